// Long texts: shortened in a list, and folded where they can be opened.

const FOLDED_START = 200; // characters
const FOLDED_END = 400;
const WORTH_FOLDING = FOLDED_START + FOLDED_END + 100;

// The nodes of a text. A long one has a button in place of its middle.
function foldedText(text) {
  const characters = [...text];
  if (characters.length <= WORTH_FOLDING) return [text];
  const start = characters.slice(0, FOLDED_START).join("");
  const middle = characters.slice(FOLDED_START, -FOLDED_END);
  const end = characters.slice(-FOLDED_END).join("");
  const opener = button("rl-unfold", () => opener.replaceWith(middle.join("")), `Show ${thousands(middle.length)} more characters`);
  return [start, opener, end];
}

function shortened(text, startLength, endLength = 0) {
  const characters = [...text];
  if (characters.length <= startLength + endLength + 5) return text;
  const start = characters.slice(0, startLength).join("");
  const end = characters.slice(characters.length - endLength).join("");
  return `${start} … ${end}`.trimEnd();
}

function countSharedCharacters(texts, characterAt) {
  const shortest = Math.min(...texts.map((text) => text.length));
  let count = 0;
  while (count < shortest && texts.every((text) => characterAt(text, count) === characterAt(texts[0], count))) count += 1;
  return count;
}

// Returns a function that shortens one of `prompts` to what tells it from the others. An instruction
// that all of them start or end with is left out, and of the rest the start and the end are kept.
function promptShortener(prompts) {
  const LONG_INSTRUCTION = 40; // characters
  const isLong = (words) => words.length > LONG_INSTRUCTION;
  const first = prompts[0];
  const sharedStart = first.slice(0, countSharedCharacters(prompts, (text, index) => text.at(index)));
  const sharedEnd = first.slice(first.length - countSharedCharacters(prompts, (text, index) => text.at(-1 - index)));
  // In whole words.
  const opening = sharedStart.slice(0, sharedStart.search(/\s\S*$/) + 1);
  const closing = sharedEnd.slice(sharedEnd.search(/\s|$/));
  const allAlike = prompts.every((prompt) => prompt === first);

  return (prompt) => {
    let rest = prompt;
    if (!allAlike && isLong(closing)) rest = `${rest.slice(0, -closing.length)} …`;
    if (!allAlike && isLong(opening)) rest = `… ${rest.slice(opening.length)}`;
    return shortened(rest, 90, 40);
  };
}
