// Building elements. Text only ever enters the page as a text node, never as markup.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child !== null));
  return node;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function shade(nats) {
  const [, background, foreground] = BANDS.find(([limit]) => (nats ?? Infinity) <= limit) ?? BANDS.at(-1);
  return `background:${background};color:${foreground}`;
}

const thousands = (count) => count.toLocaleString("en-US");
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);
const twoPlaces = (nats) => (nats === null ? "∞" : nats.toFixed(2));

// Makes a row of tokens one stop of the Tab key, with the arrow keys moving inside it.
// Returns the function that chooses a token by its index.
function chooseAmong(tokens, onChoice) {
  let current = 0;
  function choose(index) {
    tokens[current].tabIndex = -1;
    tokens[current].removeAttribute("aria-current");
    current = index;
    tokens[index].tabIndex = 0;
    tokens[index].setAttribute("aria-current", "true");
    onChoice(index);
  }
  tokens.forEach((token, index) => {
    token.tabIndex = -1;
    token.setAttribute("role", "button");
    token.addEventListener("pointermove", () => index === current || choose(index));
    token.addEventListener("focus", () => choose(index));
    token.addEventListener("keydown", (event) => {
      const moves = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: tokens.length - 1 };
      if (!(event.key in moves)) return;
      event.preventDefault();
      event.stopPropagation();
      tokens[moves[event.key]]?.focus();
    });
  });
  return choose;
}
