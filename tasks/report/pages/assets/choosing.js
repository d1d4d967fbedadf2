// Choosing a row or a token with the pointer, a finger or the keyboard.

// Makes `items` one stop of the Tab key, inside which `backKey` and `forwardKey` move the focus.
// Returns the function that moves the stop to an index.
function oneTabStop(items, backKey, forwardKey) {
  function moveStop(chosenIndex) {
    items.forEach((item, index) => (item.tabIndex = index === chosenIndex ? 0 : -1));
  }
  items.forEach((item, index) => {
    const targets = { [backKey]: index - 1, [forwardKey]: index + 1, Home: 0, End: items.length - 1 };
    item.addEventListener("focus", () => moveStop(index));
    item.addEventListener("keydown", (event) => {
      const target = targets[plainKey(event)];
      if (target === undefined) return;
      event.preventDefault();
      event.stopPropagation();
      items[target]?.focus();
    });
  });
  return moveStop;
}

// The pointer chooses a token until a click or the keyboard pins one.
class TokenChooser {
  // `onChoice(index, pinned)` is called for every choice, and `onClick(token)` after a click or a tap.
  constructor(tokens, onChoice, onClick) {
    this.tokens = tokens;
    this.onChoice = onChoice;
    this.current = 0;
    this.pinned = false;
    this.moveTabStop = oneTabStop(tokens, "ArrowLeft", "ArrowRight");
    tokens.forEach((token, index) => {
      token.setAttribute("role", "button");
      token.addEventListener("pointermove", (event) => {
        // A finger that moves is scrolling.
        if (event.pointerType !== "touch" && !this.pinned && index !== this.current) this.choose(index, false);
      });
      token.addEventListener("focus", () => this.choose(index, true));
      token.addEventListener("click", () => {
        this.choose(index, true);
        onClick(token);
      });
    });
  }

  choose(index, pinned) {
    this.tokens[this.current].removeAttribute("aria-current");
    this.tokens[index].setAttribute("aria-current", "true");
    this.current = index;
    this.pinned = pinned;
    this.moveTabStop(index);
    this.onChoice(index, pinned);
  }

  // Pins the token that an address names. If there is no such token, the first is shown.
  restore(index) {
    if (index !== null && index < this.tokens.length) this.choose(index, true);
    else this.choose(0, false);
  }

  release() {
    if (this.pinned) this.choose(this.current, false);
  }
}

// Wherever the focus is, since no token has it after a reload.
function onEscape(action) {
  document.addEventListener("keydown", (event) => {
    if (plainKey(event) === "Escape") action();
  });
}

// A panel that describes what was clicked. Where that click leaves it off screen, as on a phone, it is
// scrolled into view, and gets a button that leads back.
class DetailPanel {
  constructor(element, backLabel) {
    this.element = element;
    this.origin = null;
    this.backButton = button("rl-back", () => this.goBack(), `↑ ${backLabel}`);
  }

  show(nodes) {
    // The button stays where it is, so that it keeps the focus and its place under the pointer.
    for (const child of [...this.element.childNodes]) {
      if (child !== this.backButton) child.remove();
    }
    this.element.append(...nodes);
  }

  clear() {
    this.element.replaceChildren();
  }

  revealFrom(origin) {
    const SMALLEST_VIEW = 240; // pixels
    this.origin = origin;
    const { top, bottom, left } = this.element.getBoundingClientRect();
    const isBeside = left >= origin.getBoundingClientRect().right && top < innerHeight;
    const startsInView = isBeside || top <= innerHeight - SMALLEST_VIEW;
    if (startsInView && bottom >= SMALLEST_VIEW) return;
    this.element.prepend(this.backButton);
    this.element.scrollIntoView({ block: "start" });
  }

  goBack() {
    this.backButton.remove();
    this.origin.focus({ preventScroll: true });
    this.origin.scrollIntoView({ block: "center" });
  }
}
