// The type of a dashboard's JSON file, built from Grafana's own schema.
import type { Dashboard, FieldConfigSource, Panel, RowPanel, AnnotationQuery } from '@grafana/schema/dist/esm/raw/dashboard/x/Dashboard_types.gen';
import type * as geomap from '@grafana/schema/dist/esm/raw/composable/geomap/panelcfg/x/GeomapPanelCfg_types.gen';
import type * as heatmap from '@grafana/schema/dist/esm/raw/composable/heatmap/panelcfg/x/HeatmapPanelCfg_types.gen';
import type * as stat from '@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen';
import type * as table from '@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen';
import type * as timeseries from '@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen';

/** JSON holds an enum's value, not its name. */
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;

/** Grafana gives a default to each option that a panel leaves out. */
type Optional<T> = T extends object ? { [K in keyof T]?: Optional<T[K]> } : T;

type PanelOf<Type, Options, Custom = never> = Omit<Panel, 'type' | 'options' | 'fieldConfig'> & {
  type: Type;
  options: Optional<Options>;
  fieldConfig: Omit<FieldConfigSource, 'defaults'> & {
    defaults: Omit<FieldConfigSource['defaults'], 'custom'> & { custom?: Optional<Custom> };
  };
};

/** The schema leaves these keys to the data source. */
type PrometheusAnnotation = AnnotationQuery & Record<'expr' | 'step' | 'titleFormat' | 'textFormat', string>;

export type DashboardFile = Json<
  Omit<Dashboard, 'panels' | 'annotations'> & {
    annotations: { list: PrometheusAnnotation[] };
    panels: Array<
      | RowPanel
      | PanelOf<'geomap', geomap.Options>
      | PanelOf<'heatmap', heatmap.Options, heatmap.FieldConfig>
      | PanelOf<'stat', stat.Options>
      | PanelOf<'table', table.Options, table.FieldConfig>
      | PanelOf<'timeseries', timeseries.Options, timeseries.FieldConfig>
    >;
  }
>;
