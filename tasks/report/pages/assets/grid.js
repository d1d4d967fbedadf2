// An inspected text: a few rows of its grid at a time, around the chosen cell.
// grid_page.py describes the data. A `row` counts from the first position that the page holds.

const NO_VALUE_STYLE = "background:#e3e6ea;color:#1c2127";
const NEXT_TOKEN = 0; // in the last index of `nats` and `ranks`, where the tracked words follow it

function clamp(value, highest) {
  return Math.max(0, Math.min(highest, value));
}

class InspectionView {
  constructor(root) {
    this.root = root;
    this.data = JSON.parse(root.dataset.inspection);
    this.lastRow = this.data.tokens.length - 1;
    this.lastLayer = this.data.tops[0].length - 1;
    this.row = this.lastRow; // of the chosen cell
    this.layer = this.lastLayer;
    this.firstRowInView = null;
    this.drawnShading = null;

    this.shadingMenu = root.querySelector("select");
    this.firstShading = this.shadingMenu.value;
    this.sheet = root.querySelector(".rl-sheet");
    this.body = root.querySelector("tbody");
    [this.earlierButton, this.laterButton] = root.querySelectorAll(".rl-pager button");
    this.addElements();
    this.listen();
    this.saveState = keepInAddress(() => this.getState(), (params) => this.restoreState(params));
  }

  addElements() {
    const { tokens, words, rowsInView } = this.data;
    const hint = (sentence) => html("p", { class: "rl-note rl-hint" }, sentence);
    const controls = this.root.querySelector(".rl-controls");
    const isLong = tokens.length > rowsInView;
    controls.hidden = false;
    this.root.querySelector(".rl-pager").hidden = !isLong;

    // A long text is shown whole as well, as the way to get about in it.
    this.textTokens = isLong ? tokens.map((word) => html("span", { class: "rl-token" }, words[word])) : [];
    this.text = html("p", { class: "rl-text" }, ...this.textTokens);
    if (isLong) controls.before(hint("The whole text, which scrolls. A token has the shade of its row's last cell; tap it to go there."), this.text);
    if (this.lastRow > 0) controls.before(this.leastCertainButtons());

    this.panel = html("div", { class: "rl-panel", role: "status" });
    this.sheet.after(this.panel);
    this.sheet.parentNode.after(hint("Tap a cell, or reach the grid with Tab and move with the arrow keys, Page Up and Page Down."));
    this.trackedRows = html("tfoot");
    this.body.after(this.trackedRows);
    this.body.parentNode.setAttribute("role", "grid");
  }

  // The text's tokens that the final layer found least likely. Each leads to the cell that predicts it.
  leastCertainButtons() {
    const { tokens, words, nats } = this.data;
    const natsAfter = (row) => nats[row][this.lastLayer][NEXT_TOKEN];
    const rows = [...Array(this.lastRow).keys()].sort((a, b) => natsAfter(b) - natsAfter(a));
    const buttons = rows.slice(0, 3).map((row) => {
      const name = `“${words[tokens[row + 1]].trim()}” ${probabilityText(natsAfter(row))}`;
      return button("rl-jump", () => this.focusCell(row, this.lastLayer), name);
    });
    return html("p", { class: "rl-least-certain" }, "Least certain tokens of the text: ", ...buttons);
  }

  listen() {
    const { rowsInView } = this.data;
    this.shadingMenu.addEventListener("change", () => this.choose(this.row));
    this.earlierButton.addEventListener("click", () => this.choose(this.firstRowInView - 1));
    this.laterButton.addEventListener("click", () => this.choose(this.firstRowInView + rowsInView));
    this.textTokens.forEach((token, row) => token.addEventListener("click", () => this.choose(row)));
    this.body.addEventListener("click", ({ target }) => {
      if (target.matches("td")) this.choose(this.firstRowInView + target.parentNode.sectionRowIndex, target.cellIndex - 1);
    });
    this.body.addEventListener("keydown", (event) => {
      const { row, layer } = this;
      const targets = {
        ArrowUp: [row - 1, layer],
        ArrowDown: [row + 1, layer],
        ArrowLeft: [row, layer - 1],
        ArrowRight: [row, layer + 1],
        PageUp: [row - rowsInView, layer],
        PageDown: [row + rowsInView, layer],
        Home: [row, 0],
        End: [row, this.lastLayer],
      };
      const target = targets[plainKey(event)];
      if (!target) return;
      event.preventDefault();
      event.stopPropagation();
      this.focusCell(...target);
    });
  }

  getState() {
    return { shade: this.shadingMenu.value, position: this.positionOf(this.row), layer: this.layer };
  }

  restoreState(params) {
    const shadings = [...this.shadingMenu.options].map((option) => option.value);
    this.shadingMenu.value = shadings.includes(params.get("shade")) ? params.get("shade") : this.firstShading;
    const position = wholeNumberIn(params, "position") ?? this.positionOf(this.lastRow);
    this.show(position - this.data.firstPosition, wholeNumberIn(params, "layer") ?? this.lastLayer);
    const cell = this.chosenCell();
    this.sheet.scrollLeft = cell.offsetLeft + cell.offsetWidth - this.sheet.clientWidth;
  }

  positionOf(row) {
    return this.data.firstPosition + row;
  }

  wordOf(index) {
    return withVisibleSpaces(this.data.words[index]);
  }

  chosenCell() {
    return this.body.rows[this.row - this.firstRowInView].cells[this.layer + 1];
  }

  styleOf(row, layer) {
    const natsByShading = {
      probability: this.data.topNats[row][layer][0],
      entropy: this.data.entropy[row][layer],
      cross_entropy: this.data.nats[row][layer][NEXT_TOKEN],
    };
    const nats = natsByShading[this.shadingMenu.value];
    return nats === null ? NO_VALUE_STYLE : shade(nats);
  }

  choose(row, layer = this.layer) {
    this.show(row, layer);
    this.saveState();
  }

  focusCell(row, layer) {
    this.choose(row, layer);
    const cell = this.chosenCell();
    cell.style.scrollMarginBottom = `${this.panel.offsetHeight}px`; // which sticks to the screen's foot
    cell.focus({ preventScroll: true });
    cell.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  show(row, layer) {
    this.textTokens[this.row]?.removeAttribute("aria-current");
    this.row = clamp(row, this.lastRow);
    this.layer = clamp(layer, this.lastLayer);

    const firstRow = this.firstRowOfViewWith(this.row);
    if (firstRow !== this.firstRowInView || this.shadingMenu.value !== this.drawnShading) {
      this.firstRowInView = firstRow;
      this.drawnShading = this.shadingMenu.value;
      this.drawRows();
    }
    const previousCell = this.body.querySelector("[aria-selected]");
    previousCell?.removeAttribute("aria-selected");
    previousCell?.setAttribute("tabindex", -1);
    this.chosenCell().setAttribute("aria-selected", "true");
    this.chosenCell().tabIndex = 0;

    const token = this.textTokens[this.row];
    if (token) {
      token.setAttribute("aria-current", "true");
      const offset = token.getBoundingClientRect().top - this.text.getBoundingClientRect().top;
      this.text.scrollTop += offset - this.text.clientHeight / 2;
    }
    if (this.data.tracked.length) this.drawTrackedWords();
    this.describeChosenCell();
  }

  // The view stays if it has the row. Views count from the end of the text, so the first one seen is full.
  firstRowOfViewWith(row) {
    const { rowsInView } = this.data;
    const current = this.firstRowInView;
    if (current !== null && row >= current && row < current + rowsInView) return current;
    const viewsFromEnd = 1 + Math.floor((this.lastRow - row) / rowsInView);
    return Math.max(0, this.lastRow + 1 - viewsFromEnd * rowsInView);
  }

  drawRows() {
    const { tokens, words, tops, rowsInView } = this.data;
    const lastRowInView = Math.min(this.firstRowInView + rowsInView - 1, this.lastRow);
    const rows = [];
    for (let row = this.firstRowInView; row <= lastRowInView; row += 1) {
      const heading = html("th", { scope: "row" }, html("small", {}, this.positionOf(row)), ` ${words[tokens[row]]}`);
      const cells = tops[row].map(([top], layer) => html("td", { style: this.styleOf(row, layer), tabindex: -1 }, words[top]));
      rows.push(html("tr", {}, heading, ...cells));
    }
    this.body.replaceChildren(...rows);
    this.textTokens.forEach((token, row) => token.setAttribute("style", this.styleOf(row, this.lastLayer)));
    for (const legend of this.root.querySelectorAll("[data-shading]")) {
      legend.hidden = legend.dataset.shading !== this.shadingMenu.value;
    }
    this.earlierButton.disabled = this.firstRowInView === 0;
    this.laterButton.disabled = lastRowInView === this.lastRow;
  }

  drawTrackedWords() {
    const { tracked, nats, ranks } = this.data;
    const title = html("span", {}, "Tracked words, shaded by their probability");
    const rows = [html("tr", {}, html("th", { colspan: this.lastLayer + 2 }, title))];
    tracked.forEach((word, wordIndex) => {
      const followed = NEXT_TOKEN + 1 + wordIndex;
      const place = html("small", {}, `after position ${this.positionOf(this.row)}`);
      const row = html("tr", {}, html("th", { scope: "row" }, word, html("br"), place));
      for (let layer = 0; layer <= this.lastLayer; layer += 1) {
        const wordNats = nats[this.row][layer][followed];
        const rank = html("small", {}, `rank ${thousands(ranks[this.row][layer][followed])}`);
        row.append(html("td", { style: shade(wordNats) }, probabilityText(wordNats), rank));
      }
      rows.push(row);
    });
    this.trackedRows.replaceChildren(...rows);
  }

  describeChosenCell() {
    const { row, layer } = this;
    const { tokens, tops, topNats, entropy, nats, ranks } = this.data;
    const quoted = (word) => html("b", { class: "rl-word" }, `“${this.wordOf(word)}”`);

    const prediction = html("p", {}, "After ", quoted(tokens[row]), ` at position ${this.positionOf(row)}, layer ${layer} predicts `);
    tops[row][layer].forEach((word, index) => {
      if (index > 0) prediction.append(", ");
      prediction.append(quoted(word), ` ${probabilityText(topNats[row][layer][index])}`);
    });
    prediction.append(".");

    const details = html("p", {}, `Its entropy, or spread over all tokens, is ${natsText(entropy[row][layer])} nats.`);
    if (row < this.lastRow) {
      const nextNats = nats[row][layer][NEXT_TOKEN];
      const rank = thousands(ranks[row][layer][NEXT_TOKEN]);
      details.append(" Next in the text is ", quoted(tokens[row + 1]));
      details.append(`: ${probabilityText(nextNats)}, rank ${rank}, cross-entropy ${natsText(nextNats)} nats (−log of that probability).`);
    }

    const [finalTop] = tops[row][this.lastLayer];
    const leadLayer = firstLayerOfLead(this.lastLayer, (candidate) => tops[row][candidate][0] === finalTop);
    const link = button("rl-jump", () => this.focusCell(row, leadLayer), `layer ${leadLayer}`);
    const lead = html("p", { class: "rl-settling" }, "The model's own prediction, ", quoted(finalTop), ", leads from ", link, " on.");
    this.panel.replaceChildren(prediction, details, lead);
  }
}

mountEach(".rl-inspection[data-inspection]", (root) => new InspectionView(root));
