// Fills the table of verdicts, and keeps its filter over Back and a reload.

const FIELDS = [
  "status", "operator", "module", "source", "name", "dtype", "shape", "message", "place",
  "others", "inputs", "sentences", "ranks", "steps", "largest", "nonFinite", "outputs", "ratio",
];
const FIRST_ROWS = 10;
const MORE_ROWS = 100;
const SHOWN_RANGES = 4;
const SHOWN_MATCHES = 3;

function figure(label, text, look = "") {
  const cell = element("td", `figure ${look}`.trim(), text);
  if (text) cell.dataset.label = label;
  return cell;
}

function rangesCell(label, text) {
  if (!text) return figure(label, text);
  const parts = text.split(", ");
  if (parts.length > SHOWN_RANGES) parts.splice(SHOWN_RANGES - 1, Infinity, "…", parts.at(-1));
  // A line may break between two ranges, but not inside one.
  const spans = parts.flatMap((part, i) => [i ? ", " : "", element("span", "figure", part)]);
  const cell = element("td", "figure ranges", ...spans);
  cell.dataset.label = label;
  cell.title = text;
  return cell;
}

// A dot is a good place to break a long name.
function nameCode(className, text) {
  const parts = text.match(/[^.]+\.?|\./g) ?? [];
  return text && element("code", className, ...parts.flatMap((part) => [part, element("wbr", "")]));
}

// A row shows its worst output, so it says what else of it the search found.
function matched(label, lines, asked) {
  const found = lines.split("\n").filter(asked).slice(0, SHOWN_MATCHES);
  return found.length > 0 && element("div", "note matched", `${label} ${found.join("; ")}`);
}

function rowBody(row, asked) {
  const unseen = (text) => asked(text, [row.operator, row.name, row.dtype, row.shape]);
  const first = element(
    "tr", "",
    element("td", "", element("span", "badge", row.status)),
    element(
      "td", "",
      nameCode("operator", row.operator),
      nameCode("note", row.module),
      nameCode("note", row.source),
    ),
    element(
      "td", "",
      nameCode("", row.name),
      element("div", "note", row.dtype, " ", element("span", "shape", row.shape)),
      element("div", "note", row.place),
      matched("also", row.others, unseen),
      matched("fits inputs", row.inputs, unseen),
    ),
    rangesCell("Ranks", row.ranks),
    rangesCell("Steps", row.steps),
    figure("Largest", row.largest),
    figure("NaN or ∞", row.nonFinite, row.nonFinite === "0" ? "note" : "some"),
    figure("Outputs", row.outputs),
    figure("Error/Allowed", row.ratio),
  );
  const message = element("td", "why", row.message);
  message.colSpan = first.cells.length - 1;
  const second = row.message && element("tr", "", element("td", ""), message);
  return element("tbody", row.status, first, second);
}

function startTable({ texts, rows }) {
  const search = new Search(
    rows.map((indices) => Object.fromEntries(FIELDS.map((field, i) => [field, texts[indices[i]]]))),
  );
  const [typed, only, table, shown, longer, more, frame] = [
    "search", "only", "rows", "shown", "longer", "more", "interactive",
  ].map((id) => document.getElementById(id));
  const number = (n) => n.toLocaleString("en");
  let found;

  function remember() {
    history.replaceState({ typed: typed.value, only: only.value, count: table.tBodies.length }, "");
  }

  function extend(count) {
    const from = table.tBodies.length;
    table.append(...found.rows.slice(from, from + count).map((row) => rowBody(row, found.asked)));
    const [some, all] = [table.tBodies.length, found.rows.length];
    shown.textContent = all ? `Showing ${number(some)} of ${number(all)}` : "Nothing matches.";
    more.hidden = some === all;
    remember();
  }

  function filter(count = FIRST_ROWS) {
    found = search.find(typed.value, only.value);
    const others = `${number(found.longer)} other ${found.longer === 1 ? "row has" : "rows have"}`;
    longer.textContent = found.longer
      ? `${others} this only as part of something longer. End a word with * to see those too.`
      : "";
    table.replaceChildren(table.tHead);
    extend(count);
  }

  // The controls have autocomplete off: a browser would restore them without an event.
  function restore() {
    const state = history.state ?? { typed: typed.value, only: only.value, count: 0 };
    typed.value = state.typed;
    only.value = state.only;
    if (only.selectedIndex < 0) only.value = "";
    filter(Math.max(state.count, table.tBodies.length, FIRST_ROWS));
  }

  typed.addEventListener("input", () => filter());
  only.addEventListener("change", () => filter());
  more.addEventListener("click", () => extend(MORE_ROWS));
  addEventListener("pageshow", restore);
  addEventListener("hashchange", remember); // A link within the page makes a new entry.
  frame.hidden = false;
  restore();
}

const data = document.getElementById("data");
if (data) startTable(JSON.parse(data.textContent));
