// Fills and filters the table of verdicts. Data only ever becomes text nodes, never markup.
"use strict";

const FIELDS = [
  "status", "operator", "module", "source", "name", "dtype", "shape", "message", "place",
  "steps", "outputs", "ratio",
];
const FIRST_ROWS = 20;
const MORE_ROWS = 100;

function element(name, className, ...children) {
  const made = document.createElement(name);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function figure(label, text) {
  const cell = element("td", "figure", text);
  if (text) cell.dataset.label = label;
  return cell;
}

function line(row) {
  const optional = (name, className, text) => text && element(name, className, text);
  const tensor = [row.dtype, row.shape].filter(Boolean).join(" ");
  return element(
    "tr", row.status,
    element("td", "", element("span", "badge", row.status)),
    element(
      "td", "",
      element("code", "operator", row.operator),
      optional("code", "note", row.module),
      optional("code", "note", row.source),
    ),
    element(
      "td", "",
      element("code", "", row.name),
      element("div", "note", [tensor, row.place].filter(Boolean).join(", ")),
      optional("div", "note", row.message),
    ),
    figure("Steps", row.steps),
    figure("Outputs", row.outputs),
    figure("Error/Allowed", row.ratio),
  );
}

function start({ texts, rows: packed }) {
  const rows = packed.map((indices) => {
    const values = indices.map((index) => texts[index]);
    const row = Object.fromEntries(FIELDS.map((field, i) => [field, values[i]]));
    row.words = values.slice(0, FIELDS.indexOf("place")).join(" ").toLowerCase();
    return row;
  });
  const [search, only, body, shown, more, frame] = [
    "search", "only", "rows", "shown", "more", "interactive",
  ].map((id) => document.getElementById(id));
  let matches = rows;

  function extend(count) {
    const from = body.children.length;
    body.append(...matches.slice(from, from + count).map(line));
    const [some, all] = [body.children.length, matches.length].map((n) => n.toLocaleString("en"));
    shown.textContent = matches.length ? `Showing ${some} of ${all}` : "Nothing matches.";
    more.hidden = body.children.length === matches.length;
  }

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    matches = rows.filter(
      (row) => (!only.value || row.status === only.value) && words.every((w) => row.words.includes(w)),
    );
    body.replaceChildren();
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
