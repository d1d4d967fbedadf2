// What a whole page needs on a narrow screen.

// A figure's panels one below the other, as crops of its one image.
function stackPanels(image) {
  const count = Number(image.dataset.panels);
  const stack = html("div", { class: "stacked" });
  for (let index = 0; index < count; index += 1) {
    const style = `width:${100 * count}%;margin-left:${-100 * index}%`;
    stack.append(html("div", {}, html("img", { src: image.src, alt: index === 0 ? image.alt : "", style })));
  }
  image.after(stack);
}

// A table's rows become cards, so its cells carry their headings.
function labelCells(table) {
  const headings = table.tHead.rows[0].cells;
  for (const cell of table.querySelectorAll("td")) {
    cell.dataset.heading = headings[cell.cellIndex].textContent;
    cell.classList.toggle("blank", cell.textContent.trim() === "–");
  }
}

// Says on which sides a box holds more than it shows. Empty if it shows all.
function scrollHint(box) {
  const SLACK = 1; // pixels
  if (box.scrollWidth > box.clientWidth + SLACK) {
    const moreLeft = box.scrollLeft > SLACK;
    const moreRight = box.scrollLeft + box.clientWidth < box.scrollWidth - SLACK;
    return `${moreLeft ? "← " : ""}Scroll sideways for the rest${moreRight ? " →" : ""}`;
  }
  if (box.scrollHeight > box.clientHeight + SLACK) {
    const moreAbove = box.scrollTop > SLACK;
    const moreBelow = box.scrollTop + box.clientHeight < box.scrollHeight - SLACK;
    return `Scroll for the rest${moreAbove ? " ↑" : ""}${moreBelow ? " ↓" : ""}`;
  }
  return "";
}

// What still scrolls says so, and the keyboard can scroll it.
function addScrollHint(box) {
  const hint = html("p", { class: "scroll-hint", hidden: "" });
  box.before(hint);
  function update() {
    hint.textContent = scrollHint(box);
    hint.hidden = hint.textContent === "";
    if (box.scrollWidth > box.clientWidth) box.tabIndex = 0;
    else box.removeAttribute("tabindex");
  }
  const observer = new ResizeObserver(() => requestAnimationFrame(update));
  observer.observe(box);
  observer.observe(box.firstElementChild);
  box.addEventListener("scroll", update);
  box.addEventListener("click", update); // which may unfold a text
}

document.querySelectorAll("img[data-panels]").forEach(stackPanels);
document.querySelectorAll("table.cards").forEach(labelCells);
document.querySelectorAll(".scrolls, .rl-entry .rl-text").forEach(addScrollHint);
