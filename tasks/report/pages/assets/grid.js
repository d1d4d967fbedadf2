// An inspected text: a few rows of its grid at a time, around the chosen cell.

function mountInspection(root) {
  const data = JSON.parse(root.dataset.inspection);
  const { first, rows, words, tokens, tops, tracked } = data;
  const [last, lastLayer] = [tokens.length - 1, tops[0].length - 1];
  const [select, sheet, body] = ["select", ".rl-sheet", "tbody"].map((part) => root.querySelector(part));
  const [earlier, later] = root.querySelectorAll(".rl-pager button");
  const measures = {
    probability: (at, layer) => data.topNats[at][layer][0],
    entropy: (at, layer) => data.entropy[at][layer],
    cross_entropy: (at, layer) => data.nats[at][layer][0],
  };
  const opening = select.value;
  const chosen = { at: last, layer: lastLayer };
  let [drawn, start] = [null, 0];

  const within = (value, most) => Math.max(0, Math.min(most, value));
  const chance = (nats) => percent(Math.exp(-nats));
  const chip = (word) => html("b", { class: "rl-word" }, `“${words[word].trim()}”`);
  const paint = (nats) => (nats === null ? "background:#e3e6ea;color:#1c2127" : shade(nats));
  const styleOf = (at, layer) => paint(measures[select.value](at, layer));

  // A long text is shown whole as well, as the way to get about in it.
  const marks = last < rows ? [] : tokens.map((word) => html("span", { class: "rl-token" }, words[word]));
  const text = html("p", { class: "rl-text" }, ...marks);
  const note = (sentence) => html("p", { class: "rl-note rl-hint" }, sentence);
  const panel = html("div", { class: "rl-panel", role: "status" });
  const tracks = html("tfoot");
  const controls = root.querySelector(".rl-controls");
  [controls.hidden, earlier.parentNode.hidden] = [false, !marks.length];
  if (marks.length) controls.before(note("The whole text, which scrolls. A token has the shade of its row's last cell; tap it to go there."), text);
  sheet.after(panel, note("Tap a cell, or reach the grid with Tab and move with the arrow keys, Page Up and Page Down."));
  body.after(tracks);
  body.parentNode.setAttribute("role", "grid");

  function drawRows() {
    const shown = tops.slice(start, start + rows).map((row, offset) => {
      const at = start + offset;
      const head = html("th", { scope: "row" }, html("small", {}, `${first + at}`), ` ${words[tokens[at]]}`);
      return html("tr", {}, head, ...row.map(([top], layer) => html("td", { style: styleOf(at, layer), tabindex: -1 }, words[top])));
    });
    body.replaceChildren(...shown);
    marks.forEach((mark, at) => mark.setAttribute("style", styleOf(at, lastLayer)));
    for (const legend of root.querySelectorAll("[data-shading]")) legend.hidden = legend.dataset.shading !== select.value;
    [earlier.disabled, later.disabled] = [start === 0, start + rows > last];
  }

  function drawTracks(at) {
    const cell = (nats, rank) => html("td", { style: shade(nats) }, chance(nats), html("small", {}, `rank ${thousands(rank)}`));
    const row = (word, index) => html("tr", {},
      html("th", { scope: "row" }, word, html("br"), html("small", {}, `after position ${first + at}`)),
      ...data.nats[at].map((nats, layer) => cell(nats[index + 1], data.ranks[at][layer][index + 1])));
    const title = html("span", {}, "Tracked words, shaded by their probability");
    const heading = html("tr", {}, html("th", { colspan: lastLayer + 2 }, title));
    if (tracked.length) tracks.replaceChildren(heading, ...tracked.map(row));
  }

  function describe(at, layer) {
    const candidates = tops[at][layer].flatMap((word, index) => [index ? ", " : "", chip(word), ` ${chance(data.topNats[at][layer][index])}`]);
    const [nats, rank] = [data.nats[at][layer][0], data.ranks[at][layer][0]];
    const next = () => [" Next in the text is ", chip(tokens[at + 1]), `: ${chance(nats)}, rank ${thousands(rank)}, cross-entropy ${twoPlaces(nats)} nats (−log of that probability).`];
    panel.replaceChildren(
      html("p", {}, "After ", chip(tokens[at]), ` at position ${first + at}, layer ${layer} predicts `, ...candidates, "."),
      html("p", {}, `Its entropy, or spread over all tokens, is ${twoPlaces(data.entropy[at][layer])} nats.`, ...(at < last ? next() : [])),
    );
  }

  // Returns the chosen cell. Views count from the end of the text, so that the first one seen is full.
  function show(wantedAt, wantedLayer) {
    const [at, layer] = [within(wantedAt, last), within(wantedLayer, lastLayer)];
    if (at < start || at >= start + rows || !drawn) start = Math.max(0, last + 1 - rows * (1 + Math.floor((last - at) / rows)));
    if (drawn !== `${select.value} ${start}`) drawRows();
    drawn = `${select.value} ${start}`;
    marks[chosen.at]?.removeAttribute("aria-current");
    marks[at]?.setAttribute("aria-current", "true");
    if (marks.length) text.scrollTop += marks[at].getBoundingClientRect().top - text.getBoundingClientRect().top - text.clientHeight / 2;
    Object.assign(chosen, { at, layer });
    const before = body.querySelector("[aria-selected]");
    before?.removeAttribute("aria-selected");
    before?.setAttribute("tabindex", -1);
    const cell = body.rows[at - start].cells[layer + 1];
    cell.setAttribute("aria-selected", "true");
    cell.tabIndex = 0;
    drawTracks(at);
    describe(at, layer);
    return cell;
  }

  const save = keepInAddress(
    () => ({ shade: select.value, position: first + chosen.at, layer: chosen.layer }),
    (params) => {
      const number = (name, otherwise) => (/^\d+$/.test(params.get(name)) ? Number(params.get(name)) : otherwise);
      select.value = Object.hasOwn(measures, params.get("shade")) ? params.get("shade") : opening;
      const cell = show(number("position", first + last) - first, number("layer", lastLayer));
      sheet.scrollLeft = cell.offsetLeft + cell.offsetWidth - sheet.clientWidth;
    },
  );
  function choose(at, layer = chosen.layer) {
    const cell = show(at, layer);
    save();
    return cell;
  }

  select.addEventListener("change", () => choose(chosen.at));
  earlier.addEventListener("click", () => choose(start - 1));
  later.addEventListener("click", () => choose(start + rows));
  marks.forEach((mark, at) => mark.addEventListener("click", () => choose(at)));
  body.addEventListener("click", ({ target }) => {
    if (target.matches("td")) choose(start + target.parentNode.sectionRowIndex, target.cellIndex - 1);
  });
  body.addEventListener("keydown", (event) => {
    const move = {
      ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1],
      PageUp: [-rows, 0], PageDown: [rows, 0], Home: [0, -Infinity], End: [0, Infinity],
    }[plainKey(event)];
    if (!move) return;
    event.preventDefault();
    event.stopPropagation();
    const cell = choose(chosen.at + move[0], chosen.layer + move[1]);
    cell.style.scrollMarginBottom = `${panel.offsetHeight}px`; // which sticks to the screen's foot
    cell.focus({ preventScroll: true });
    cell.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}

// In a notebook each output runs this again, and takes only the grids that are still bare.
for (const root of document.querySelectorAll(".rl-inspection[data-inspection]:not([data-mounted])")) {
  root.dataset.mounted = "";
  mountInspection(root);
}
