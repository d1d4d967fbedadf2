// Finding examples by what a reader types.

// Case, accents, the shapes of quotes and dashes, and the amount of white space make no difference to a search.
function normalized(text) {
  return text
    .replace(/[‘’‚ʼ′`´]/g, "'")
    .replace(/[“”„«»]/g, '"')
    .replace(/[‐-―−]/g, "-")
    .normalize("NFKD")
    .replace(/[\u0300-\u036f]/g, "")
    .replace(/\s+/g, " ")
    .toLowerCase()
    .replaceAll("ς", "σ");
}

function joinedAsWritten(question, answer = "") {
  const hasNoSpaces = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}]$/u.test(question.slice(-2));
  return hasNoSpaces ? question + answer : `${question} ${answer}`;
}

const searchTexts = new Map(); // by example, made on the first search

// A prompt is joined to its answers, so that a phrase may run from the one into the other.
function searchTextOf(example) {
  if (!searchTexts.has(example)) {
    const { prompt, inTemplate, emitted, expected, group, thinking = "", turns = [], choices = [], samples = [], otherTexts = [] } = example;
    const turnTexts = turns.map(([, content]) => content);
    const texts = [group, thinking, ...turnTexts, ...otherTexts];
    for (const question of [prompt, inTemplate ?? turnTexts.at(-1) ?? ""]) {
      texts.push(joinedAsWritten(question, emitted), joinedAsWritten(question, expected));
    }
    for (const { text } of [...choices, ...samples]) texts.push(text);
    searchTexts.set(example, texts.map(normalized).join("\n"));
  }
  return searchTexts.get(example);
}

function holdingAll(examples, parts) {
  return examples.filter((example) => parts.every((part) => searchTextOf(example).includes(part)));
}

// The example of that number comes first. Then those with the whole phrase or, if none has it, with all its words.
// "#12" and "example 12" find that example alone.
function search(examples, query) {
  const phrase = normalized(query).trim();
  if (!phrase) return examples;
  const asNumber = phrase.replace(/[, ]/g, "").match(/^(?<prefix>#|example)?(?<id>\d+)$/)?.groups;
  const byNumber = examples.filter((example) => asNumber && example.id === Number(asNumber.id));
  if (byNumber.length && asNumber.prefix) return byNumber;
  let byText = holdingAll(examples, [phrase]);
  if (!byText.length) byText = holdingAll(examples, phrase.split(" "));
  return [...new Set([...byNumber, ...byText])];
}

// The normalized text under `root`, and for each of its characters the place that it comes from.
function placedText(root) {
  const places = [];
  let text = "";
  let block = null;
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode;
    const ownBlock = node.parentElement.closest("p, td, th, h3, dt, dd, div");
    if (ownBlock !== block) {
      block = ownBlock;
      text += "\n";
      places.push(null);
    }
    let start = 0;
    for (const character of node.data) {
      const place = { node, start, end: (start += character.length) };
      const plain = normalized(character);
      if (plain === " " && places.at(-1)?.isSpace) continue;
      text += plain;
      places.push(...Array(plain.length).fill({ ...place, isSpace: plain === " " }));
    }
  }
  return { text, places };
}

// Of the whole phrase or, if it is not there, of its words.
function rangesOfHits(root, phrase) {
  const { text, places } = placedText(root);
  const ranges = [];
  for (const part of text.includes(phrase) ? [phrase] : phrase.split(" ")) {
    for (let at = text.indexOf(part); at >= 0; at = text.indexOf(part, at + part.length)) {
      const [first, last] = [places[at], places[at + part.length - 1]];
      const range = new Range();
      range.setStart(first.node, first.start);
      range.setEnd(last.node, last.end);
      ranges.push(range);
    }
  }
  return ranges;
}

// Keeps what is typed into `input` highlighted and in view under `root`, whenever that is drawn again.
function showHits(root, input) {
  if (!window.Highlight) return;
  if (!CSS.highlights.has("hit")) CSS.highlights.set("hit", new Highlight());
  const highlight = CSS.highlights.get("hit");
  const revealed = new WeakSet(); // once each, so that a reader can scroll away
  let ranges = [];

  function reveal(range) {
    const box = range.startContainer.parentElement.closest(".context, details");
    if (!box || !root.contains(box) || revealed.has(box)) return;
    revealed.add(box);
    if (box.matches("details")) box.open = true;
    else if (!box.querySelector(".evidence")) box.scrollTop += range.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 3;
  }

  function update() {
    for (const range of ranges) highlight.delete(range);
    const phrase = normalized(input.value).trim();
    if (phrase) for (const opener of root.querySelectorAll(".rl-unfold")) opener.click();
    ranges = phrase ? rangesOfHits(root, phrase) : [];
    for (const range of ranges) highlight.add(range);
    ranges.forEach(reveal);
  }
  new MutationObserver(update).observe(root, { childList: true, subtree: true });
  update();
}
