// Sorting, search, copying and the theme. This script follows tables.js.

const collator = new Intl.Collator("en", { numeric: true });
const searchBox = document.getElementById("search");

function sortTable(heading) {
  const table = heading.closest("table");
  const initial = heading.matches(".number") && heading.cellIndex > 0 ? "descending" : "ascending";
  const order = { ascending: "descending", descending: "ascending" }[heading.ariaSort] ?? initial;
  for (const other of selectAll("th", table)) other.ariaSort = other === heading ? order : null;

  const getCell = (item) => (item.rows?.[0] ?? item).cells[heading.cellIndex];
  const compareCells = (first, second) =>
    "sort" in first.dataset
      ? first.dataset.sort - second.dataset.sort
      : collator.compare(first.textContent, second.textContent);
  const sign = order === "ascending" ? 1 : -1;
  const items = selectAll(".item", table).sort((first, second) => sign * compareCells(getCell(first), getCell(second)));
  for (const item of items) item.parentNode.append(item);
}

// Text nodes are joined by spaces, so that no word is found across two of them.
function getSearchText(element) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode.data);
  return texts.join(" ").toLowerCase();
}

// A complete address or a number matches only as a whole; any other word matches as a substring.
function compileWord(word) {
  const escapeText = (text) => text.replace(/[^\w]/g, "\\$&");
  const ipv6 = word.includes(":") && !word.endsWith(":") && URL.canParse(`http://[${word}]`);
  if (ipv6) return new RegExp(`(?<![\\w:])${new URL(`http://[${word}]`).hostname.slice(1, -1)}(?!:?\\w)`);
  if (/^\d+((\.\d+){3})?$/.test(word)) return new RegExp(`(?<!\\d[.,]?)${escapeText(word)}(?![.,]?\\d)`);
  return new RegExp((/^\d+\.[\d.]*$/.test(word) ? "(?<!\\d\\.?)" : "") + escapeText(word));
}

const staticItems = selectAll(".item").map((element) => ({ element, text: getSearchText(element) }));

function applySearch(query) {
  const patterns = query.toLowerCase().replaceAll("[.]", ".").split(/\s+/).filter(Boolean).map(compileWord);
  const isMatch = (text) => patterns.every((pattern) => pattern.test(text));
  let matchCount = fillIndexTables(patterns.length ? isMatch : null);
  for (const { element, text } of staticItems) matchCount += !element.classList.toggle("unmatched", !isMatch(text));
  for (const lane of selectAll(".lane")) {
    lane.classList.toggle("unmatched", document.getElementById(lane.hash.slice(1)).matches(".unmatched"));
  }
  document.body.classList.toggle("searching", patterns.length > 0);
  const caveat = index.points.every((point) => point.isComplete) ? "" : " (the least busy hosts are not listed)";
  document.getElementById("matches").value = patterns.length ? `${formatCount(matchCount)} found${caveat}` : "";
}

async function copyCode(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Press Ctrl+C";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

// A click that ends a selection of the row's text does not toggle it.
function toggleIncident(row, target) {
  const toggle = row.querySelector(".toggle");
  const isSelecting = !getSelection().isCollapsed && row.contains(getSelection().anchorNode);
  if (target === toggle || !isSelecting) toggle.ariaExpanded = toggle.ariaExpanded !== "true";
}

function revealIncident(link) {
  const incident = document.getElementById(link.hash.slice(1));
  incident.classList.remove("unmatched");
  incident.querySelector(".toggle").ariaExpanded = true;
}

const clickHandlers = {
  th: sortTable,
  ".copy": copyCode,
  "#theme": switchTheme,
  ".head": toggleIncident,
  'a[href^="#incident-"]': revealIncident,
};
document.addEventListener("click", ({ target }) => {
  for (const [selector, handler] of Object.entries(clickHandlers)) {
    if (target.closest(selector)) handler(target.closest(selector), target);
  }
});
searchBox.addEventListener("input", () => applySearch(searchBox.value));
addEventListener("beforeprint", () => searchBox.value && applySearch(""));
addEventListener("afterprint", () => searchBox.value && applySearch(searchBox.value));
applySearch(searchBox.value);

for (const { id } of selectAll("section")) {
  document.querySelector("nav").append(createElement("a", { href: `#${id}` }, id[0].toUpperCase() + id.slice(1)));
}
