// Brings shaded texts to life. Without this script they are still there, one below the other.

function mountReader(root) {
  const { texts, words } = JSON.parse(root.dataset.reader);
  const entries = [...root.querySelectorAll(".rl-entry")];
  const panel = html("div", { class: "rl-panel", role: "region", "aria-label": "The chosen token" });
  const choosers = new Map();

  function show(shown) {
    entries.forEach((entry, index) => (entry.hidden = index !== shown));
    const tokens = [...entries[shown].querySelectorAll(".rl-token")];
    if (!tokens.length) return panel.replaceChildren();
    const describe = (index) => panel.replaceChildren(...describePiece(texts[shown][index], words));
    if (!choosers.has(shown)) choosers.set(shown, chooseAmong(tokens, describe));
    choosers.get(shown)(0);
  }

  if (!entries.length) return;
  const column = root.querySelector(".rl-texts");
  if (entries.length > 1) {
    const options = entries.map((entry) =>
      html("option", {}, `${entry.dataset.example}: ${[...entry.querySelector(".rl-prompt").textContent].slice(0, 90).join("")}`),
    );
    const chooser = html("select", { class: "rl-chooser", "aria-label": "Prompt" }, ...options);
    chooser.addEventListener("change", () => show(chooser.selectedIndex));
    column.prepend(chooser);
  }
  column.append(html("p", { class: "rl-note" }, "Point at a token, or reach the text with Tab and move with ← and →."));
  column.after(panel);
  show(0);
}

// In a notebook each output runs this again, and takes only the readers that are still bare.
for (const root of document.querySelectorAll(".rl-reader[data-reader]:not([data-mounted])")) {
  root.dataset.mounted = "";
  mountReader(root);
}
