// Draws the cells, areas, legend and layer switch. Users' text only ever becomes a text node.
function drawLayers(map, data) {
  const COLOURS = ["#ffe9a8", "#fec965", "#fd9a44", "#f4592c", "#d11a21", "#800026"];
  const sampled = data.cells.filter((cell) => cell.properties.rate !== null);
  const hottest = Math.max(0, ...sampled.map((cell) => cell.properties.rate));
  // Each colour starts at half the rate of the next, since a city's rates span orders of magnitude.
  const floors = COLOURS.map((_, step) => (step ? hottest / 2 ** (COLOURS.length - step) : 0));
  const colour = (rate) => COLOURS[floors.filter((floor) => rate >= floor).length - 1];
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

  // Shapes go on the copy of the world nearest the hottest cell, so the antimeridian tears nothing.
  const first = (positions) => (Array.isArray(positions[0]) ? first(positions[0]) : positions);
  const anchor = data.cells.length ? first(data.cells[0].geometry.coordinates)[0] : 0;
  function nearAnchor(polygon) {
    const east = polygon[0].map(([lon]) => lon).sort((a, b) => a - b);
    const turn = 360 * Math.round((anchor - (east[0] + east[east.length - 1]) / 2) / 360);
    polygon.flat().forEach((position) => (position[0] += turn));
  }
  for (const { geometry } of [...data.cells, ...data.areas]) {
    (geometry.type === "Polygon" ? [geometry.coordinates] : geometry.coordinates).forEach(nearAnchor);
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
  if (data.tiles) overlays.Background = L.tileLayer(data.tiles, { attribution: data.attribution }).addTo(map);
  L.control.layers(views, overlays, { collapsed: false }).addTo(map);

  function key(text, className, background = "") {
    const swatch = element("i", [], className);
    swatch.style.background = background;
    return [swatch, text];
  }
  const steps = floors.map((floor, step) =>
    key(`${figure(floor)} to ${figure(floors[step + 1] ?? hottest)} records/s`, "", COLOURS[step]),
  );
  const legend = L.control({ position: "bottomright" });
  legend.onAdd = () =>
    lines(
      data.topic,
      [
        ...data.captions,
        ...(sampled.length ? steps.reverse() : ["No cell has been sampled yet"]),
        salted.length && key("Salted", "salted"),
        data.areas.length && key("Area", "area"),
      ],
      "panel legend",
    );
  legend.addTo(map);

  // The view holds the cells with nearly all the traffic: a stray fix at (0, 0) must not zoom it out.
  let covered = 0;
  const total = sampled.reduce((sum, cell) => sum + cell.properties.rate, 0);
  const bulk = sampled.filter((cell) => (covered += cell.properties.rate) - cell.properties.rate <= 0.97 * total);
  const home = bulk.filter((cell) => Math.hypot(...first(cell.geometry.coordinates)) > 0.5);
  const framed = [home, data.cells, data.areas].find((features) => features.length);
  if (framed) map.fitBounds(L.geoJSON(framed).getBounds(), { padding: [40, 40], animate: false });
}
