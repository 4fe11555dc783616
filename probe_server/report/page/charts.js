// Writes a mark's figure below its chart, for a tap, a pointer or the arrow keys.

// A failure can be two pixels wide among passes, so a finger this close to one means it.
const REACH_PX = 8;
const ARROWS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

function distance(mark, { clientX: x, clientY: y }, reach) {
  const box = mark.getBoundingClientRect();
  const across = Math.max(box.left - x, 0, x - box.right);
  const down = Math.max(box.top - y, 0, y - box.bottom);
  const isSmallFailure = mark.matches(".error, .warning") && box.width < 2 * REACH_PX;
  // Where dots overlap, their centres decide.
  const offCentre = Math.hypot(box.x + box.width / 2 - x, box.y + box.height / 2 - y);
  return Math.hypot(across, down) - (isSmallFailure ? reach : 0) + offCentre / 1000;
}

// `makeMarks` waits for the first use, since a page's maps may have twenty thousand.
function addReading(chart, makeMarks) {
  if (!chart.querySelector("title, .wrong")) return;
  const reading = element("p", "reading note", "Tap or point at a mark for its figure.");
  let marks;
  let chosen = -1;

  function choose(index) {
    if (index === chosen) return;
    marks[chosen]?.classList.remove("chosen");
    chosen = index;
    marks[chosen].classList.add("chosen");
    reading.classList.remove("note");
    reading.textContent = marks[chosen].textContent;
  }

  function chooseNearest(event) {
    marks ??= makeMarks(chart);
    const reach = event.pointerType === "mouse" ? 0 : REACH_PX;
    const distances = marks.map((mark) => distance(mark, event, reach));
    choose(distances.indexOf(Math.min(...distances)));
  }

  chart.addEventListener("pointerup", chooseNearest);
  chart.addEventListener("pointermove", (event) => {
    if (event.pointerType === "mouse") chooseNearest(event);
  });
  chart.addEventListener("keydown", (event) => {
    if (!(event.key in ARROWS) || event.altKey || event.metaKey) return;
    event.preventDefault();
    marks ??= makeMarks(chart);
    choose(Math.min(Math.max(chosen + ARROWS[event.key], 0), marks.length - 1));
  });
  chart.tabIndex = 0;
  reading.setAttribute("aria-live", "polite");
  chart.after(reading);
}

// The elements of an axis that fall in a cell, as the server's `error_map` bins them.
function binned(noun, cell, cells, size) {
  const [first, end] = [cell, cell + 1].map((edge) => Math.ceil((edge * size) / cells));
  return end - first > 1 ? `${noun}s ${first}\u2013${end - 1}` : `${noun} ${first}`;
}

// A map is drawn as a few paths, to keep the file small. This adds a mark for each wrong cell.
function addCellMarks(map) {
  const shape = map.dataset.shape.split(" ").filter(Boolean).map(Number);
  const width = shape.pop() ?? 1;
  const height = shape.reduce((product, size) => product * size, 1);
  const grid = map.viewBox.baseVal;
  for (const cell of map.dataset.shares.split(" ").filter(Boolean)) {
    const [x, y, share] = cell.split(",").map(Number);
    const [mark, title] = ["rect", "title"].map((tag) => document.createElementNS(map.namespaceURI, tag));
    const place = `${binned("row", y, grid.height, height)}, ${binned("column", x, grid.width, width)}`;
    title.textContent = `${place}: ${Number((share * 100).toPrecision(2))}% wrong`;
    for (const [name, value] of Object.entries({ x, y, width: 1, height: 1, class: "cell" })) {
      mark.setAttribute(name, value);
    }
    mark.append(title);
    map.append(mark);
  }
  return titledMarks(map);
}

function titledMarks(chart) {
  return [...chart.querySelectorAll("title")].map((title) => title.parentNode);
}

document.querySelectorAll(".chart").forEach((chart) => addReading(chart, titledMarks));
document.querySelectorAll(".map svg").forEach((map) => addReading(map, addCellMarks));
