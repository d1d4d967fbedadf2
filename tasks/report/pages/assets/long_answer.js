// One long answer beside its context. sentence_listing.py describes an answer and its sentences.

function formatScore(score, value) {
  if (value === null) return "–";
  if (score.unit !== "nats") return percent(value);
  return `${fixed(value, 2).replace("-0.00", "0.00")} nats`;
}

function sentenceShade(score, value) {
  if (value === null) return "";
  return bandStyle(BANDS[score.limits.filter((limit) => value > limit).length]);
}

// Names and values in a row. A value is the user's text, and may be long.
function namedValues(className, pairs) {
  const items = pairs.map(([name, value]) => html("li", {}, html("span", {}, name), " ", html("bdi", {}, ...foldedText(value))));
  return html("ul", { class: className }, ...items);
}

class AnswerCard {
  // `rankedBy` and `shadedBy` index `scores`. `onChoice(index)` is told of each chosen sentence, and of null for none.
  constructor(answer, context, { scores, rankedBy, shadedBy }, onChoice) {
    Object.assign(this, { answer, context, scores, shadedBy, onChoice });
    this.sentenceElements = answer.sentences.map((sentence, index) => this.sentenceElement(sentence, index));
    this.moveTabStop = oneTabStop(this.sentenceElements, "ArrowLeft", "ArrowRight");
    this.moveTabStop(0);
    this.details = html("div", { class: "sentence-details", "aria-live": "polite" });

    const columns = html("div", { class: "answer-and-context" }, this.answerColumn());
    if (context) columns.append(this.contextColumn());
    this.element = html("article", { class: "long-answer", "data-id": answer.id }, ...this.header(rankedBy), columns);
  }

  header(rankedBy) {
    const { id, group, correct, flagged, prompt, expected, thinking, columns } = this.answer;
    const score = this.scores[rankedBy];
    const title = html("h3", {}, html("b", { class: "answer-score", title: score.title }, formatScore(score, this.answer.scores[rankedBy])));
    title.append(" ", html("span", {}, `Example ${id}`));
    if (flagged) title.append(" ", html("span", {}, "⚑ Flagged"));
    if (correct !== null) {
      const grade = gradeOf(this.answer);
      title.append(" ", html("span", { class: grade.className }, grade.sign, grade.word));
    }
    const question = prompt ? html("p", { class: "question text", dir: "auto" }, ...foldedText(prompt)) : null;
    const expectation = expected ? note("Expected: ", ...foldedText(expected)) : null;
    const thought = thinking ? note("Not checked, as it is a thought: ", ...foldedText(thinking)) : null;
    return [html("header", {}, title, namedValues("own-columns", group ? [...columns, ["group", group]] : columns)), question, expectation, thought];
  }

  sentenceElement(sentence, index) {
    const style = sentenceShade(this.scores[this.shadedBy], sentence.scores[this.shadedBy]);
    const stretches = sentence.stretches.map(([text, isMarked]) => (isMarked ? html("u", { class: "marked" }, text) : text));
    const element = html("span", { class: "sentence", role: "button", style }, ...stretches);
    if (sentence.flagged) element.dataset.status = sentence.status ?? "flagged";
    // A pointer's focus chooses nothing, or the details would come between the pointer and its click.
    element.addEventListener("focus", () => element.matches(":focus-visible") && this.onChoice(index));
    element.addEventListener("click", () => this.onChoice(index));
    for (const event of ["keyup", "click"]) element.addEventListener(event, () => this.uncover(element));
    element.addEventListener("keydown", (event) => {
      if (!["Enter", " "].includes(plainKey(event))) return;
      event.preventDefault();
      this.onChoice(index);
    });
    return element;
  }

  // The details stick to the window's lower edge, where they may cover the sentence, and its
  // evidence beside it may lie below the window.
  uncover(element) {
    if (!this.details.hasChildNodes()) return;
    const MARGIN = 8; // pixels
    const sentence = element.getBoundingClientRect();
    const evidence = this.element.querySelector(".evidence")?.getBoundingClientRect();
    const isBeside = evidence && evidence.left > sentence.right;
    const hidden = Math.max(sentence.bottom + this.details.offsetHeight, isBeside ? evidence.bottom : 0) - innerHeight;
    if (hidden > 0) scrollBy(0, Math.min(hidden + MARGIN, Math.max(sentence.top, 0)));
  }

  // For a sentence that a link has chosen.
  reveal(index) {
    this.sentenceElements[index].scrollIntoView({ block: "center" });
    this.uncover(this.sentenceElements[index]);
  }

  answerColumn() {
    const nodes = this.answer.sentences.flatMap(({ before }, index) => [before, this.sentenceElements[index]]);
    const text = html("p", { class: "answer-text text", dir: "auto" }, ...nodes, this.answer.rest);
    return html("div", {}, html("small", {}, "Answer", ...this.mostDoubtful()), text, this.details);
  }

  // Names the sentence with the highest score, in a button that chooses it.
  mostDoubtful() {
    const values = this.answer.sentences.map((sentence) => sentence.scores[this.shadedBy] ?? -Infinity);
    const highest = Math.max(...values);
    if (values.length < 2 || highest === -Infinity) return [];
    const index = values.indexOf(highest);
    const goThere = () => {
      this.sentenceElements[index].focus();
      this.sentenceElements[index].click();
    };
    return [" · most doubtful: ", button("rl-jump", goThere, `sentence ${index + 1}, ${formatScore(this.scores[this.shadedBy], highest)}`)];
  }

  contextColumn() {
    this.contextText = html("p", { class: "text", dir: "auto" }, this.context.join(""));
    this.contextBox = html("div", { class: "context", role: "region", "aria-label": `The context of example ${this.answer.id}` }, this.contextText);
    const column = html("div", { class: "context-column" }, html("small", {}, "Context"), this.contextBox);
    this.contextPanel = new DetailPanel(column, "Back to the sentence");
    addScrollHint(this.contextBox);
    return column;
  }

  // Null chooses none.
  choose(index) {
    this.sentenceElements.forEach((element, other) => element.setAttribute("aria-current", other === index));
    const sentence = this.answer.sentences[index];
    if (this.context) this.lightEvidence(sentence?.evidence);
    this.details.replaceChildren(...(sentence ? this.describeSentence(sentence, index) : []));
    if (!sentence) return;
    this.moveTabStop(index);
    if (this.context) this.contextPanel.origin = this.sentenceElements[index];
  }

  lightEvidence(evidence) {
    const joined = (start, end) => this.context.slice(start, end).join("");
    if (!evidence) {
      this.contextText.replaceChildren(joined());
      return;
    }
    const [start, end] = evidence;
    const mark = html("mark", { class: "evidence" }, joined(start, end));
    this.contextText.replaceChildren(joined(0, start), mark, joined(end));
    // Only the box moves, so that the sentence stays under the pointer.
    const ROOM_ABOVE = 48; // pixels
    this.contextBox.scrollTop = mark.offsetTop - ROOM_ABOVE;
  }

  describeSentence(sentence, index) {
    const title = html("p", {}, html("b", {}, `Sentence ${index + 1} of ${this.answer.sentences.length}.`));
    if (sentence.status) title.append(" ", html("b", { class: `status ${sentence.status}` }, sentence.status.replace("_", " ")));
    if (sentence.correct !== null) title.append(sentence.correct ? " Nothing in it is marked." : " It is marked as wrong.");
    const values = this.scores.map((score, place) => [score, sentence.scores[place]]).filter(([, value]) => value !== null);
    const closer = button("close-details", () => this.onChoice(null), "×");
    closer.setAttribute("aria-label", "Close the details");
    const nodes = [closer, title, namedValues("sentence-scores", values.map(([score, value]) => [score.label, formatScore(score, value)]))];
    if (!this.context || sentence.status === "no_claim") return nodes;
    if (!sentence.evidence) return [...nodes, html("p", { class: "closest" }, "Nothing in the context has its key words.")];

    const evidence = this.context.slice(...sentence.evidence).join("");
    if (!evidence) return [...nodes, html("p", { class: "closest" }, "Its evidence is in the part of the context that the page has no room for.")];
    const goThere = button("rl-jump", () => this.contextPanel.revealFrom(this.sentenceElements[index]), "Show in the context");
    return [...nodes, html("p", { class: "closest" }, "Evidence: “", html("bdi", {}, shortened(evidence, 160)), "” ", goThere)];
  }
}
