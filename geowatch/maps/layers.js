// Draws the cells, areas, legend and layer switch. Users' text only ever becomes a text node.
function drawLayers(map, data) {
  document.getElementById("static-map").remove();
  const sampled = data.cells.filter((cell) => cell.properties.rate !== null);
  const colour = (rate) => data.colours[data.floors.filter((floor) => rate >= floor).length - 1];
  const figure = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });

  function element(tag, children, className = "") {
    const node = L.DomUtil.create(tag, className);
    node.append(...children);
    return node;
  }

  function lines(title, rest, className) {
    const rows = rest.filter(Boolean).map((row) => element("div", [row].flat()));
    return element("div", [element("b", [title]), ...rows], className);
  }

  function describe({ cell, place, rate, margin, share, partitions, salted }) {
    return lines(place ?? cell, [
      cell,
      rate === null ? "Not among the sampled cells shown" : `${figure(rate)}${margin ? ` ± ${figure(margin)}` : ""} records/s`,
      share !== null && `${figure(100 * share)}% of the topic`,
      partitions.length && `Partition ${partitions.slice(0, 12).join(", ")}${partitions.length > 12 ? ", …" : ""}`,
      salted && `Salted: ${salted}`,
    ]);
  }

  function layer(features, pane, style, tooltip) {
    return L.geoJSON(features, {
      pane,
      style: ({ properties }) => ({ className: pane, ...style(properties) }),
      onEachFeature: ({ properties }, shape) => shape.bindTooltip(() => tooltip(properties), { sticky: true }),
    });
  }
  ["areas", "cells", "salted"].forEach((pane, level) => (map.createPane(pane).style.zIndex = 410 + level));
  const filled = ({ rate }) => ({ color: "#fff", weight: 0.6, fillColor: colour(rate), fillOpacity: 0.72 });
  const outlined = ({ rate }) => ({ color: "#0b57d0", weight: 3, fill: rate === null, fillOpacity: 0 });
  const plain = () => ({ color: "#7b8794", weight: 0.8, fillColor: "#fff", fillOpacity: 0.3 });

  const byPartition = {};
  for (const cell of sampled) {
    for (const partition of cell.properties.partitions) (byPartition[partition] ??= []).push(cell);
  }
  const views = { "All partitions": layer(sampled, "cells", filled, describe).addTo(map) };
  for (const [partition, cells] of Object.entries(byPartition)) {
    views[`Partition ${partition}`] = layer(cells, "cells", filled, describe);
  }
  const overlays = {};
  const salted = data.cells.filter((cell) => cell.properties.salted);
  if (salted.length) overlays["Salted cells"] = layer(salted, "salted", outlined, describe).addTo(map);
  if (data.areas.length) overlays.Areas = layer(data.areas, "areas", plain, ({ name }) => lines(name, [])).addTo(map);
  const label = ([text, lon, lat]) =>
    L.marker([lat, lon], { interactive: false, icon: L.divIcon({ className: "place", html: element("span", [text]) }) });
  if (data.labels.length) overlays.Places = L.layerGroup(data.labels.map(label)).addTo(map);
  if (data.tiles) overlays.Background = L.tileLayer(data.tiles, { attribution: data.attribution }).addTo(map);
  L.control.layers(views, overlays, { collapsed: false }).addTo(map);

  function key(text, className, background = "") {
    const swatch = element("i", [], className);
    swatch.style.background = background;
    return [swatch, text];
  }
  const steps = data.legend.map(([background, text]) => key(text, "", background));
  const legend = L.control({ position: "bottomright" });
  legend.onAdd = () =>
    lines(
      data.topic,
      [
        ...data.captions,
        ...(sampled.length ? steps : ["No cell has been sampled yet"]),
        salted.length && key("Salted", "salted"),
        data.areas.length && key("Area", "area"),
      ],
      "panel legend",
    );
  legend.addTo(map);

  if (data.bounds) {
    const [west, south, east, north] = data.bounds;
    map.fitBounds([[south, west], [north, east]], { padding: [40, 40], animate: false });
  }
}
