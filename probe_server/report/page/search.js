// Decides which rows a search finds. What was copied from the page must find its own rows only.

const RANGES = String.raw`\d+(?:[-–]\d+)?(?:,\d+(?:[-–]\d+)?)*`;
// "since step 2", "rank=1", "Ranks 0–3, 5".
const PLACE = new RegExp(
  String.raw`(?:^| )\(?(?:since |from |on )?(rank|step)s?(?: ?[:=] ?| )(${RANGES})[,.:;)]*(?= |$)`,
  "g",
);
// A card's "0–3, 5 (5 of 8 ranks)".
const CARD_RANKS = new RegExp(
  String.raw`(?:ranks? )?(${RANGES})(?: and [\d,]+ more, up to \d+)? \([\d,]+ of [\d,]+ ranks\)`,
);
// A card's labels, which a selection easily takes along.
const LABEL = /(?:^| )(?:module|source|also in|first error|first warning)(?= \S)/g;
const DTYPE = /^(?:b?float|u?int|complex)(?:4|8|16|32|64|128)$/;

// A shape becomes one word, and like a dtype it is spelled as on a card: (2, 8) is [2,8].
function normal(text) {
  return text
    .toLowerCase()
    .replace(/\s+/g, " ")
    .replace(/(\d), (?=\d)|(\]), (?=[[.])/g, "$1$2,")
    .replace(/torch\.size\((\[[\d,]*\])\)/g, "$1")
    .replace(/\((?:(\d+(?:,\d+)+)|(\d+),)?\)/g, "[$1$2]")
    .replace(/\btorch\.(?=b?float|u?int\d|complex\d|bool\b)/g, "")
    .trim();
}

// Return a line as it is searched, and each shape or dtype if it lists several.
function spelled(text) {
  const line = normal(text);
  if (line.startsWith("[")) return [...new Set([line, ...(line.match(/\[[\d,]*\]/g) ?? [])])];
  return /^\w+(, \w+)+$/.test(line) ? [line, ...line.split(", ")] : [line].filter(Boolean);
}

// Whether `text` holds `word`, and no number runs on at either end: 1 is not in 10.
function holds(text, word) {
  const isDigit = (character) => character >= "0" && character <= "9";
  for (let at = text.indexOf(word); at >= 0; at = text.indexOf(word, at + 1)) {
    const runsBack = isDigit(word[0]) && isDigit(text[at - 1]);
    const runsOn = isDigit(word.at(-1)) && isDigit(text[at + word.length]);
    if (!runsBack && !runsOn) return true;
  }
  return false;
}

function parseRanges(text) {
  return (text.match(/\d+(?:[-–]\d+)?/g) ?? []).map((range) => {
    const ends = range.split(/[-–]/).map(Number);
    return [ends[0], ends.at(-1)];
  });
}

// A term tests a list of texts. `inside` is what it would find as a mere part of a name.
function wordTerm(word, isWholeName) {
  const part = word.replace(/^\*+|\*+$/g, "");
  const inside = (texts) => texts.some((text) => text.includes(part));
  if (isWholeName(word)) {
    const children = `${word}.`;
    const test = (texts) => texts.some((text) => text === word || text.startsWith(children));
    return { test, inside, field: "names" };
  }
  const test = part === word ? (texts) => texts.some((text) => holds(text, word)) : inside;
  return { test, inside, field: "texts" };
}

function placeTerm(kind, wanted) {
  const test = (ranges) => ranges.some(([a, b]) => wanted.some(([c, d]) => a <= d && c <= b));
  return { test, field: `${kind}s` };
}

class Search {
  #entries;
  #names;
  #spellings = new Map();

  constructor(rows) {
    this.rows = rows;
  }

  // `asked` tells whether a text holds a word that none of the `shown` texts does. `longer` counts
  // the further rows that hold every word, but some only within a longer name or number.
  find(typed, status) {
    const query = normal(typed);
    const wanted = (row) => !status || row.status === status;
    if (!query) return { rows: this.rows.filter(wanted), asked: () => false, longer: 0 };
    this.#index();
    const terms = this.#terms(query);
    const entries = this.#entries.filter((entry) => wanted(entry.row));
    const exact = (entry, term) => term.test(entry[term.field]);
    const found = entries.filter((entry) => terms.every((term) => exact(entry, term)));
    const loose = entries.filter((entry) =>
      terms.every((term) => (term.inside ? term.inside(entry.texts) : exact(entry, term))),
    );
    return {
      rows: found.map((entry) => entry.row),
      asked: (text, shown) => {
        const has = (term, one) => term.inside && term.test(this.#spell(one));
        return terms.some((term) => has(term, text) && !shown.some((one) => has(term, one)));
      },
      longer: loose.length - found.length,
    };
  }

  #terms(query) {
    const isWholeName = (word) => this.#names.has(word) || DTYPE.test(word);
    if (isWholeName(query)) return [wordTerm(query, isWholeName)];
    const terms = [];
    const rest = query.replace(CARD_RANKS, "ranks $1").replace(PLACE, (_, kind, ranges) => {
      terms.push(placeTerm(kind, parseRanges(ranges)));
      return "";
    });
    const words = rest.replace(LABEL, "").split(" ").filter(Boolean);
    const sentence = query.replace(/\.$/, "");
    const quoted = (sentences) => sentences.some((text) => holds(text, sentence));
    if (words.length > 2 && this.#entries.some((entry) => quoted(entry.sentences))) {
      return [{ test: quoted, field: "sentences" }];
    }
    for (const word of words) {
      const bare = word.replace(/^[,(]+|[,:;)]+$/g, "");
      const glued = /^(rank|step)(\d+)$/.exec(word);
      if (glued && !this.#entries.some((entry) => entry.texts.some((text) => holds(text, word)))) {
        terms.push(placeTerm(glued[1], parseRanges(glued[2])));
      } else {
        terms.push(wordTerm(isWholeName(word) || !bare ? word : bare, isWholeName));
      }
    }
    return terms;
  }

  #index() {
    if (this.#entries) return;
    const spell = (...texts) => texts.flatMap((text) => this.#spell(text));
    this.#entries = this.rows.map((row) => {
      const names = spell(
        row.status, row.operator, row.module, row.source, row.name, row.dtype, row.shape,
        row.others, row.inputs,
      );
      return {
        row,
        names,
        texts: [
          ...names,
          ...spell(row.message, row.ranks, row.steps, row.outputs, row.ratio),
          ...spell(row.largest, row.nonFinite),
        ],
        sentences: spell(row.message, row.sentences),
        ranks: parseRanges(row.ranks),
        steps: parseRanges(row.steps),
      };
    });
    this.#names = new Set(this.#entries.flatMap((entry) => entry.names));
  }

  #spell(text) {
    if (!this.#spellings.has(text)) {
      const lines = text.split("\n"); // Rows share most of their lines.
      const spellings = lines.length > 1 ? lines.flatMap((line) => this.#spell(line)) : spelled(text);
      this.#spellings.set(text, spellings);
    }
    return this.#spellings.get(text);
  }
}
