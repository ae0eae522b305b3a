// The tables, the diagram and the chart that are drawn from the search index (search_index.py).
"use strict";

const TOP_COUNT = 50; // rows selected by bytes, by flows and by incident
const MAX_MATCHES = 150; // rows shown during a search
const MAX_TAGS = 3;
const MAX_DRAWN_PAIRS = 14;
const LEVEL_COUNT = 90; // as in activity.py
const ZERO_LEVEL = 35;
const SEVERITIES = { 1: "Critical", 2: "High", 3: "Medium", 4: "Low" };

const selectAll = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const index = JSON.parse(document.getElementById("index").textContent);

// Strings among `children` become text nodes, so no value from a capture is parsed as markup.
function createElement(tag, attributes, ...children) {
  const isSvg = tag === "svg" || tag === "path";
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function formatSi(value, unit = "B") {
  const exponent = Math.min(Math.max(Math.floor(Math.log10(value / 0.9995) / 3), 0), 4);
  return `${Number((value / 1000 ** exponent).toPrecision(3))} ${["", "k", "M", "G", "T"][exponent]}${unit}`;
}

const formatCount = new Intl.NumberFormat("en").format;
const createTextCell = (text, className = "address") => createElement("td", { class: className }, text);

function createNumberCell(value, format = formatCount, maximum = 0) {
  const bar = maximum ? { style: `--share:${(100 * value) / maximum}%` } : {};
  return createElement("td", { class: "number", "data-sort": value, ...bar }, format(value));
}

function createTagCell(incidents) {
  const byTitle = Map.groupBy(incidents, (incident) => incident.title);
  const tags = [...byTitle.values()].slice(0, MAX_TAGS).flatMap(([{ id, severity, title }]) => [
    createElement("a", { class: `tag severity-${severity}`, href: `#incident-${id}` }, title),
    " ",
  ]);
  return createElement("td", {}, ...tags);
}

const incidents = index.incidents.map(([id, severity, title, sources, targets]) => {
  const text = [id, SEVERITIES[severity], title, ...sources, ...targets].join(" ").toLowerCase();
  return { id, severity, title, sources, targets, text };
});

function loadPoint(point, pointIndex) {
  const ids = new Set(point.incidentIds);
  const incidentsByHost = new Map();
  for (const incident of incidents.slice(0, index.shownCount).filter(({ id }) => ids.has(id))) {
    for (const host of new Set([...incident.sources, ...incident.targets])) {
      incidentsByHost.set(host, [...(incidentsByHost.get(host) ?? []), incident]);
    }
  }
  const findIncidents = (client, server) =>
    (incidentsByHost.get(client) ?? []).filter(
      ({ sources, targets }) =>
        !server ||
        (sources.includes(client) && targets.includes(server)) ||
        (sources.includes(server) && targets.includes(client)),
    );
  const buildRow = (entry, row) => {
    const [addresses, [flows, sent, received]] = [entry.slice(0, -3), entry.slice(-3)];
    const names = addresses.map((address) => point.names[address] ?? "");
    const related = findIncidents(...addresses);
    const labels = [...names, ...related.map(({ title }) => title)].join(" ").toLowerCase();
    const text = `${addresses.join(" ")} ${labels}`;
    const size = sent + received;
    return { point, number: pointIndex + 1, row, addresses, names, related, flows, sent, received, size, text };
  };
  return { hosts: point.hosts.map(buildRow), pairs: point.pairs.map(buildRow) };
}

const points = index.points.map(loadPoint);
const collectRows = (name) => points.flatMap((point) => point[name]).sort((first, second) => second.size - first.size);

function selectTopRows(rows) {
  const byFlows = rows.toSorted((first, second) => second.flows - first.flows);
  const involved = rows.filter(({ related }) => related.length);
  const selected = new Set([rows, byFlows, involved].flatMap((ranked) => ranked.slice(0, TOP_COUNT)));
  return rows.filter((row) => selected.has(row));
}

function createTrafficCells(row, rows) {
  return [
    ...(points.length > 1 ? [createNumberCell(row.number)] : []),
    ...row.addresses.map((address) => createTextCell(address)),
    ...(row.addresses.length === 1 ? [createTextCell(row.names[0], "wrap")] : []),
    createTagCell(row.related),
    createNumberCell(row.flows, formatCount, Math.max(...rows.map(({ flows }) => flows))),
    createNumberCell(row.sent, formatSi),
    createNumberCell(row.received, formatSi),
    createNumberCell(row.size, formatSi, rows[0].size),
  ];
}

function createIncidentCells({ id, severity, title, sources, targets }) {
  const tag = createElement("span", { class: `tag severity-${severity}` }, SEVERITIES[severity]);
  const texts = [title, id, sources.join(", "), targets.join(", ")];
  return [createElement("td", { "data-sort": severity }, tag), ...texts.map((text) => createTextCell(text, "wrap"))];
}

// Draw the pairs with incidents and those with the most bytes. A line's width increases with its byte count.
function drawDiagram(pairs) {
  const involved = pairs.filter(({ related }) => related.length).slice(0, MAX_DRAWN_PAIRS / 2);
  const drawn = [...new Set([...involved, ...pairs.slice(0, MAX_DRAWN_PAIRS)])].slice(0, MAX_DRAWN_PAIRS);
  const getLabel = (pair, side) => pair.addresses[side] + (points.length > 1 ? ` (point ${pair.number})` : "");
  const labels = [0, 1].map((side) => [...new Set(drawn.map((pair) => getLabel(pair, side)))]);
  const lines = drawn.map((pair) => {
    const [start, end] = [0, 1].map((side) => labels[side].indexOf(getLabel(pair, side)) + 0.5);
    return createElement("path", {
      d: `M0 ${start}C1 ${start} 1 ${end} 2 ${end}`,
      "stroke-width": 1.5 + 14 * Math.sqrt(pair.size / (pairs[0].size || 1)),
      class: pair.related.length ? "suspect" : "",
    });
  });
  const rowCount = Math.max(labels[0].length, labels[1].length);
  const attributes = { viewBox: `0 0 2 ${rowCount}`, preserveAspectRatio: "none", style: `height:${24 * rowCount}px` };
  const svg = createElement("svg", { ...attributes, role: "img", "aria-label": "Clients and servers" }, ...lines.reverse());
  const [clients, servers] = labels.map((texts) =>
    createElement("div", {}, ...texts.map((text) => createElement("div", { title: text }, text))),
  );
  document.querySelector(".diagram").replaceChildren(...(drawn.length ? [clients, svg, servers] : []));
}

// Draw the summed traffic of `hosts` in each timeline. Without a search or a match, the chart is hidden.
function drawActivity(hosts, isSearching) {
  const seriesByPoint = [...Map.groupBy(isSearching ? hosts : [], (host) => host.point.activity)].map(
    ([{ start, step, offsets, peaks, levels }, members]) => {
      const rates = [];
      for (const { row } of members) {
        for (let bin = 0; bin < levels[row]?.length; bin++) {
          const bytes = (peaks[row] * (levels[row].charCodeAt(bin) - ZERO_LEVEL)) / LEVEL_COUNT;
          rates[offsets[row] + bin] = (rates[offsets[row] + bin] ?? 0) + (8e6 * bytes) / step;
        }
      }
      return rates.flatMap((rate, bin) => (rate ? [{ first: start + bin * step, step, rate }] : []));
    },
  );
  for (const card of selectAll("#timeline .card")) {
    const [start, stop, chart] = [Number(card.dataset.start), Number(card.dataset.stop), card.querySelector(".matching")];
    const bins = seriesByPoint.flat().filter(({ first, step }) => first < stop && first + step > start);
    const peak = Math.max(0, ...bins.map(({ rate }) => rate));
    const toPercent = (time) => 100 * Math.min(Math.max((time - start) / (stop - start), 0), 1);
    const bars = bins.map(
      ({ first, step, rate }) => `M${toPercent(first)} 100V${100 - (100 * rate) / peak}H${toPercent(first + step)}V100`,
    );
    const subject = hosts.length === 1 ? hosts[0].addresses[0] : `${formatCount(hosts.length)} matching hosts`;
    chart.hidden = !bins.length;
    chart.querySelector("span").textContent = `${formatSi(peak, "bit/s")}: ${subject}`;
    chart.querySelector("path").setAttribute("d", bars.join(""));
  }
}

const sites = index.sites.flat().map(([client, name, address, port, time, connections, sent, received, isPopular]) => {
  const text = `${client} ${name} ${address} ${port}`.toLowerCase();
  return { client, name, address, port, time, connections, size: sent + received, isPopular, text };
});

function createSiteCells({ client, name, address, port, time, connections, size, isPopular }) {
  return [
    createTextCell(new Date(1000 * time).toISOString().slice(0, 19).replace("T", " "), ""),
    createTextCell(client),
    createTextCell(name, isPopular ? "address" : "address rare"),
    createTextCell(address),
    createNumberCell(port, String),
    createNumberCell(connections),
    createNumberCell(size, formatSi),
  ];
}

const selectFirstSites = (rows) => rows.slice(0, MAX_MATCHES).sort((first, second) => first.time - second.time);

const indexTables = [
  { selector: "#sites tbody", rows: sites, createCells: createSiteCells, select: selectFirstSites },
  { selector: "#hosts tbody", rows: collectRows("hosts"), createCells: createTrafficCells, draw: drawActivity },
  { selector: "#pairs tbody", rows: collectRows("pairs"), createCells: createTrafficCells, draw: drawDiagram },
  { selector: "#omitted", rows: incidents.slice(index.shownCount), createCells: createIncidentCells, select: () => [] },
].filter(({ selector }) => document.querySelector(selector));

// Show the rows whose text satisfies `isMatch`, or the top rows if it is null. Return the number of matching rows.
function fillIndexTables(isMatch) {
  let matchCount = 0;
  for (const table of indexTables) {
    table.topRows ??= (table.select ?? selectTopRows)(table.rows);
    const matches = isMatch ? table.rows.filter(({ text }) => isMatch(text)) : table.topRows;
    const shown = isMatch ? matches.slice(0, MAX_MATCHES) : matches;
    const body = document.querySelector(table.selector);
    body.replaceChildren(...shown.map((row) => createElement("tr", { class: "item" }, ...table.createCells(row, shown))));
    for (const heading of selectAll("th", body.parentNode)) heading.ariaSort = null;
    body.parentNode.deleteCaption();
    if (shown.length < matches.length) {
      body.parentNode.createCaption().textContent = `The first ${shown.length} of ${formatCount(matches.length)} matches`;
    }
    table.draw?.(matches, Boolean(isMatch));
    matchCount += matches.length;
  }
  return matchCount;
}
