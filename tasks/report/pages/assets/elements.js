// What every page's script builds on. Text only ever enters the page as a text node, never as markup.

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

// Rounds as Python does, which wrote the page's other numbers: an exact tie goes to the even digit.
function fixed(value, places) {
  const exact = value.toFixed(places + 30);
  return /[02468]50{29}$/.test(exact) ? exact.slice(0, -30) : value.toFixed(places);
}

const thousands = (count) => count.toLocaleString("en-US");
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${fixed(100 * share, 1)}%`);
const twoPlaces = (nats) => (nats === null || nats === Infinity ? "∞" : fixed(Math.max(nats, 0), 2));

// With Alt, Ctrl or Meta, a key is the browser's.
const plainKey = (event) => (event.altKey || event.ctrlKey || event.metaKey ? null : event.key);

// Makes `items` one stop of the Tab key, inside which the keys `back` and `forth` move the focus.
// Returns the function that moves the stop to an index.
function oneTabStop(items, back, forth) {
  const stopAt = (index) => items.forEach((item, other) => (item.tabIndex = other === index ? 0 : -1));
  items.forEach((item, index) => {
    item.addEventListener("focus", () => stopAt(index));
    item.addEventListener("keydown", (event) => {
      const target = { [back]: index - 1, [forth]: index + 1, Home: 0, End: items.length - 1 }[plainKey(event)];
      if (target === undefined) return;
      event.preventDefault();
      event.stopPropagation();
      items[target]?.focus();
    });
  });
  return stopAt;
}

// The pointer chooses a token until a click or the keyboard pins one. Escape lets it go.
// Calls onChoice(index, pinned), and returns the function that chooses with the same arguments.
function chooseAmong(tokens, onChoice) {
  let [current, pinned] = [0, false];
  const stopAt = oneTabStop(tokens, "ArrowLeft", "ArrowRight");
  function choose(index, pin = false) {
    tokens[current].removeAttribute("aria-current");
    [current, pinned] = [index, pin];
    tokens[index].setAttribute("aria-current", "true");
    stopAt(index);
    onChoice(index, pin);
  }
  tokens.forEach((token, index) => {
    token.setAttribute("role", "button");
    token.addEventListener("pointermove", () => pinned || index === current || choose(index));
    for (const type of ["focus", "click"]) token.addEventListener(type, () => choose(index, true));
    token.addEventListener("keydown", (event) => event.key === "Escape" && choose(index));
  });
  return choose;
}

// Keeps a page's state after the # of its address, so that Back, a reload and a shared link restore it.
// `state()` gives an object, less what is null; `restore(params)` is called now and when the address changes.
// Returns the function to call after a change. A notebook's address is not ours, and is left alone.
function keepInAddress(state, restore) {
  const ours = document.documentElement.hasAttribute("data-reslens");
  const read = () => restore(new URLSearchParams(ours ? location.hash.slice(1) : ""));
  function save() {
    const hash = String(new URLSearchParams(Object.entries(state()).filter(([, value]) => value !== null)));
    if (ours && hash !== location.hash.slice(1)) history.replaceState(null, "", `#${hash}`);
  }
  // A link to a section changes the address but not the state, which goes back into it.
  const isSection = () => document.getElementById(location.hash.slice(1)) !== null;
  if (ours) addEventListener("hashchange", () => (isSection() ? save() : read()));
  read();
  return save;
}
