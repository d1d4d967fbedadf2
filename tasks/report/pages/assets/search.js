// Finding examples by what a reader types.

// Case, accents, the shapes of quotes and dashes, and white space make no difference to a search.
function normalized(text) {
  return text
    .replace(/[‘’‚ʼ′`´]/g, "'")
    .replace(/[“”„«»]/g, '"')
    .replace(/[‐-―−]/g, "-")
    .normalize("NFKD")
    .replace(/[\u0300-\u036f\s]/g, "")
    .toLowerCase();
}

const searchTexts = new Map(); // by example, made on the first search

// A prompt is joined to its answers, so that a phrase may run from the one into the other.
function searchTextOf(example) {
  if (!searchTexts.has(example)) {
    const { prompt, inTemplate, emitted, expected, group, thinking = "", turns = [], choices = [], samples = [], otherTexts = [] } = example;
    const turnTexts = turns.map(([, content]) => content);
    const texts = [group, thinking, ...turnTexts, ...otherTexts];
    for (const question of [prompt, inTemplate ?? turnTexts.at(-1) ?? ""]) texts.push(question + emitted, question + expected);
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
  const phrase = normalized(query);
  if (!phrase) return examples;
  const asNumber = phrase.replaceAll(",", "").match(/^(?<prefix>#|example)?(?<id>\d+)$/)?.groups;
  const byNumber = examples.filter((example) => asNumber && example.id === Number(asNumber.id));
  if (byNumber.length && asNumber.prefix) return byNumber;
  let byText = holdingAll(examples, [phrase]);
  if (!byText.length) byText = holdingAll(examples, query.split(/\s+/).map(normalized));
  return [...new Set([...byNumber, ...byText])];
}
