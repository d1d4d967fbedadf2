// Brings shaded texts to life. Without this script they are still there, one below the other.

function mountReader(root) {
  const { texts, words } = JSON.parse(root.dataset.reader);
  const entries = [...root.querySelectorAll(".rl-entry")];
  if (!entries.length) return;
  const panel = html("div", { class: "rl-panel", role: "region", "aria-label": "The chosen token" });
  const options = entries.map((entry) =>
    html("option", {}, `${entry.dataset.example}: ${[...entry.querySelector(".rl-prompt").textContent].slice(0, 90).join("")}`),
  );
  const menu = html("select", { class: "rl-chooser", "aria-label": "Prompt", autocomplete: "off" }, ...options);
  const choosers = [];
  let [pinned, save] = [null, () => {}];

  function show(shown, token = null) {
    menu.selectedIndex = shown;
    entries.forEach((entry, index) => (entry.hidden = index !== shown));
    const tokens = [...entries[shown].querySelectorAll(".rl-token")];
    pinned = null;
    if (!tokens.length) return panel.replaceChildren();
    choosers[shown] ??= chooseAmong(tokens, (index, pin) => {
      panel.replaceChildren(...describePiece(texts[shown][index], words));
      pinned = pin ? index : null;
      save();
    });
    choosers[shown](...tokenNamed(token, tokens));
  }

  const column = root.querySelector(".rl-texts");
  if (entries.length > 1) column.prepend(menu);
  column.append(html("p", { class: "rl-note rl-hint" }, TOKEN_HINT));
  column.after(panel);
  save = keepInAddress(
    () => ({ text: menu.selectedIndex ? entries[menu.selectedIndex].dataset.example : null, token: pinned }),
    (params) => show(Math.max(0, entries.findIndex((entry) => entry.dataset.example === params.get("text"))), params.get("token")),
  );
  menu.addEventListener("change", () => {
    show(menu.selectedIndex);
    save();
  });
}

// In a notebook each output runs this again, and takes only the readers that are still bare.
for (const root of document.querySelectorAll(".rl-reader[data-reader]:not([data-mounted])")) {
  root.dataset.mounted = "";
  mountReader(root);
}
