// What a whole page needs on a narrow screen.

// A figure's panels one below the other, as crops of its one image.
for (const image of document.querySelectorAll("img[data-panels]")) {
  const count = Number(image.dataset.panels);
  const crops = Array.from({ length: count }, (_, index) =>
    html("div", {}, html("img", { src: image.src, alt: index ? "" : image.alt, style: `width:${100 * count}%;margin-left:${-100 * index}%` })),
  );
  image.after(html("div", { class: "stacked" }, ...crops));
}

// A table's rows as cards, whose cells carry their headings.
for (const table of document.querySelectorAll("table.cards")) {
  const headings = table.tHead.rows[0].cells;
  for (const cell of table.querySelectorAll("td")) {
    cell.dataset.heading = headings[cell.cellIndex].textContent;
    cell.classList.toggle("blank", cell.textContent.trim() === "–");
  }
}

// What still scrolls says so, and the keyboard can scroll it.
for (const box of document.querySelectorAll(".scrolls, .rl-entry .rl-text")) {
  const hint = html("p", { class: "scroll-hint", hidden: "" });
  box.before(hint);
  const observer = new ResizeObserver(() => requestAnimationFrame(() => {
    const [across, down] = [box.scrollWidth > box.clientWidth + 1, box.scrollHeight > box.clientHeight + 1];
    hint.textContent = across ? "Scroll sideways for the rest →" : "Scroll for the rest ↓";
    hint.hidden = !across && !down;
    if (across) box.tabIndex = 0;
    else box.removeAttribute("tabindex");
  }));
  for (const element of [box, box.firstElementChild]) observer.observe(element);
}
