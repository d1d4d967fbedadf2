// A generation's texts: one at a time, with the chosen token's layers beside it.
// Without this script they are still there, one below the other.

function mountShadedTexts(root) {
  const { texts, words } = JSON.parse(root.dataset.texts);
  const entries = [...root.querySelectorAll(".rl-entry")];
  if (!entries.length) return;
  const promptElements = entries.map((entry) => entry.querySelector(".rl-prompt"));
  const prompts = promptElements.map((element) => element.textContent);
  const shortPrompt = promptShortener(prompts);
  const options = entries.map((entry, index) => html("option", {}, `${entry.dataset.example}: ${shortPrompt(prompts[index])}`));
  const menu = html("select", { class: "rl-chooser", "aria-label": "Prompt", autocomplete: "off" }, ...options);
  const panel = new DetailPanel(html("div", { class: "rl-panel", role: "region", "aria-label": "The chosen token" }), "Back to the text");
  const choosers = new Map(); // by the index of each text that has been shown; null for one without tokens
  let pinnedToken = null;
  let saveState = () => {}; // nothing is saved while the address is first read

  function prepareText(textIndex) {
    const pieces = texts[textIndex];
    const tokenElements = [...entries[textIndex].querySelectorAll(".rl-token")];
    promptElements[textIndex].replaceChildren(...foldedText(prompts[textIndex]));
    if (!pieces.length) return null;
    if (pieces.length > 1) entries[textIndex].append(leastCertainButtons(pieces, words, tokenElements));
    // A long prompt would fill the box, and hide the text that follows it.
    const box = promptElements[textIndex].parentNode;
    const firstTokenTop = tokenElements[0].getBoundingClientRect().top - box.getBoundingClientRect().top;
    box.scrollTop = firstTokenTop - box.clientHeight / 2;

    function showToken(index, pinned) {
      panel.show(describePiece(pieces[index], words));
      pinnedToken = pinned ? index : null;
      saveState();
    }
    return new TokenChooser(tokenElements, showToken, (token) => panel.revealFrom(token));
  }

  function showText(textIndex, tokenIndex) {
    menu.selectedIndex = textIndex;
    entries.forEach((entry, index) => (entry.hidden = index !== textIndex));
    if (!choosers.has(textIndex)) choosers.set(textIndex, prepareText(textIndex));
    pinnedToken = null;
    panel.clear();
    choosers.get(textIndex)?.restore(tokenIndex);
  }

  function getState() {
    const isFirstText = menu.selectedIndex === 0;
    return { text: isFirstText ? null : entries[menu.selectedIndex].dataset.example, token: pinnedToken };
  }

  function restoreState(params) {
    const textIndex = entries.findIndex((entry) => entry.dataset.example === params.get("text"));
    showText(Math.max(0, textIndex), wholeNumberIn(params, "token"));
  }

  const column = root.querySelector(".rl-texts");
  if (entries.length > 1) column.prepend(menu);
  column.querySelector(".rl-legend").after(html("p", { class: "rl-note rl-hint" }, TOKEN_HINT));
  column.after(panel.element);
  saveState = keepInAddress(getState, restoreState);
  menu.addEventListener("change", () => {
    showText(menu.selectedIndex, null);
    saveState();
  });
  onEscape(() => choosers.get(menu.selectedIndex)?.release());
}

mountEach(".rl-reader[data-texts]", mountShadedTexts);
