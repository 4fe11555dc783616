// Fills and filters the table of verdicts. Data only ever becomes text nodes, never markup.
"use strict";

const FIELDS = [
  "status", "operator", "module", "source", "name", "dtype", "shape", "message", "place",
  "steps", "outputs", "ratio",
];
const FIRST_ROWS = 10;
const MORE_ROWS = 100;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function figure(label, text) {
  const cell = element("td", "figure", text);
  if (text) cell.dataset.label = label;
  return cell;
}

// A dot is a good place to break a long name.
function name(className, text) {
  const parts = text.match(/[^.]+\.?|\./g) ?? [];
  return text && element("code", className, ...parts.flatMap((part) => [part, element("wbr", "")]));
}

function entry(row) {
  const tensor = [row.dtype, row.shape].filter(Boolean).join(" ");
  const first = element(
    "tr", "",
    element("td", "", element("span", "badge", row.status)),
    element(
      "td", "",
      name("operator", row.operator),
      name("note", row.module),
      name("note", row.source),
    ),
    element(
      "td", "",
      name("", row.name),
      element("div", "note", tensor),
      element("div", "note", row.place),
    ),
    figure("Steps", row.steps),
    figure("Outputs", row.outputs),
    figure("Error/Allowed", row.ratio),
  );
  const message = element("td", "why", row.message);
  message.colSpan = first.cells.length - 1;
  const second = row.message && element("tr", "", element("td", ""), message);
  return element("tbody", row.status, first, second);
}

function start({ texts, rows: packed }) {
  const rows = packed.map((indices) => {
    const values = indices.map((index) => texts[index]);
    const row = Object.fromEntries(FIELDS.map((field, i) => [field, values[i]]));
    row.words = values.slice(0, FIELDS.indexOf("place")).join(" ").toLowerCase();
    return row;
  });
  const [search, only, table, shown, more, frame] = [
    "search", "only", "rows", "shown", "more", "interactive",
  ].map((id) => document.getElementById(id));
  let matches = rows;

  function extend(count) {
    const from = table.tBodies.length;
    table.append(...matches.slice(from, from + count).map(entry));
    const [some, all] = [table.tBodies.length, matches.length].map((n) => n.toLocaleString("en"));
    shown.textContent = matches.length ? `Showing ${some} of ${all}` : "Nothing matches.";
    more.hidden = table.tBodies.length === matches.length;
  }

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    matches = rows.filter(
      (row) => (!only.value || row.status === only.value) && words.every((w) => row.words.includes(w)),
    );
    table.replaceChildren(table.tHead);
    extend(FIRST_ROWS);
  }

  search.addEventListener("input", filter);
  only.addEventListener("change", filter);
  more.addEventListener("click", () => extend(MORE_ROWS));
  frame.hidden = false;
  filter();
}

const data = document.getElementById("data");
if (data) start(JSON.parse(data.textContent));
