// The list of long answers, the most doubtful first. All that it shows follows from `state`.

class LongAnswerList {
  static ON_A_PAGE = 5;
  static FILTERS = {
    all: () => true,
    wrong: (answer) => answer.correct === false,
    correct: (answer) => answer.correct === true,
    unlabelled: (answer) => answer.correct === null,
    flagged: (answer) => answer.flagged === true,
    missed: LongAnswerList.isMissed,
    falseAlarm: LongAnswerList.isFalseAlarm,
    missedSentence: (answer) => answer.sentences.some(LongAnswerList.isMissed),
    falseAlarmSentence: (answer) => answer.sentences.some(LongAnswerList.isFalseAlarm),
  };
  static CONTROLS = ["find", "show", "rank", "first"];

  // Of an answer or a sentence.
  static isMissed({ correct, flagged }) {
    return correct === false && flagged === false;
  }

  static isFalseAlarm({ correct, flagged }) {
    return correct === true && flagged === true;
  }

  constructor(section) {
    Object.assign(this, JSON.parse(section.dataset.answers));
    for (const answer of this.answers) {
      const parts = answer.sentences.flatMap(({ before, stretches }) => [before, ...stretches.map(([text]) => text)]);
      answer.emitted = parts.join("") + answer.rest;
      answer.otherTexts = [this.contexts[answer.context]?.join("") ?? "", ...answer.columns.map(([, value]) => value)];
    }
    this.part = (name) => section.querySelector(`#answers-${name}`);
    this.firstState = { find: "", show: "all", rank: this.scores[0].name, first: "highest", sheet: 0, answer: null, sentence: null };
    this.cards = [];
    this.listen();
    showHits(this.part("cards"), this.part("find"));
    this.save = keepInAddress(() => this.changedState(), (params) => this.restore(params));
    if (isNewVisit() && Object.keys(this.changedState()).length) {
      section.scrollIntoView();
      this.revealChoice();
    }
    // After the address has been read. A link to the address that the page has already changes nothing.
    addEventListener("hashchange", ({ newURL }) => newURL.includes("sentence=") && this.revealChoice());
    for (const link of document.querySelectorAll(".worst a")) {
      link.addEventListener("click", () => link.hash === location.hash && this.revealChoice());
    }
  }

  revealChoice() {
    this.chosenCard()?.reveal(this.state.sentence);
  }

  listen() {
    for (const name of LongAnswerList.CONTROLS) {
      this.part(name).addEventListener("input", () => this.change({ [name]: this.part(name).value, sheet: 0 }));
    }
    this.part("previous").addEventListener("click", () => this.change({ sheet: this.state.sheet - 1 }));
    this.part("next").addEventListener("click", () => this.change({ sheet: this.state.sheet + 1 }));
    this.part("more").addEventListener("click", () => {
      this.change({ sheet: this.state.sheet + 1 });
      this.part("count").focus({ preventScroll: true });
      this.part("count").scrollIntoView();
    });
    onEscape(() => {
      this.choose(null, null);
      this.save();
    });
  }

  changedState() {
    return Object.fromEntries(Object.entries(this.state).filter(([name, value]) => value !== this.firstState[name]));
  }

  // An address may be of another run, or edited: what this page cannot show is left at its default.
  restore(params) {
    this.state = { ...this.firstState, find: params.get("find") ?? "", sheet: wholeNumberIn(params, "sheet") ?? 0 };
    for (const name of ["show", "rank", "first"]) {
      if ([...this.part(name).options].some((option) => option.value === params.get(name))) this.state[name] = params.get(name);
    }
    for (const name of LongAnswerList.CONTROLS) this.part(name).value = this.state[name];
    const id = wholeNumberIn(params, "answer");
    const place = this.matchingAnswers().findIndex((answer) => answer.id === id);
    if (place >= 0) this.state.sheet = Math.floor(place / LongAnswerList.ON_A_PAGE);
    this.showCards();
    this.choose(id, wholeNumberIn(params, "sentence"));
  }

  change(changes) {
    Object.assign(this.state, changes, { answer: null, sentence: null });
    this.showCards();
    this.save();
  }

  chosenCard() {
    return this.cards.find((card) => card.answer.id === this.state.answer);
  }

  // The card that had the choice keeps its height, or those below would move under the pointer.
  choose(id, sentence) {
    const previous = this.chosenCard();
    if (previous) previous.element.style.minHeight = `${previous.element.offsetHeight}px`;
    previous?.choose(null);
    const card = this.cards.find(({ answer }) => answer.id === id && answer.sentences[sentence]);
    Object.assign(this.state, card ? { answer: id, sentence } : { answer: null, sentence: null });
    card?.choose(sentence);
  }

  // The places in `scores` of what ranks the answers, and of what shades their sentences.
  chosenScores() {
    const rankedBy = this.scores.findIndex((score) => score.name === this.state.rank);
    const shadedBy = this.scores[rankedBy].limits ? rankedBy : this.scores.findIndex((score) => score.limits);
    return { rankedBy, shadedBy };
  }

  matchingAnswers() {
    const { rankedBy, shadedBy } = this.chosenScores();
    const direction = this.state.first === "lowest" ? 1 : -1;
    const ofWorstSentence = ({ sentences }) => {
      const scores = sentences.map((sentence) => sentence.scores[shadedBy] ?? null).filter((score) => score !== null);
      return scores.length ? Math.max(...scores) : null;
    };
    const values = new Map(this.answers.map((answer) => [answer, this.state.first === "sentence" ? ofWorstSentence(answer) : answer.scores[rankedBy]]));
    const valueOf = (answer) => values.get(answer);
    const lacksValue = (answer) => Number(valueOf(answer) === null);
    const filtered = this.answers.filter(LongAnswerList.FILTERS[this.state.show]);
    filtered.sort((a, b) => lacksValue(a) - lacksValue(b) || direction * (valueOf(a) - valueOf(b)));
    return search(filtered, this.state.find);
  }

  showCards() {
    const { ON_A_PAGE } = LongAnswerList;
    const { rankedBy, shadedBy } = this.chosenScores();
    const matches = this.matchingAnswers();
    const lastSheet = Math.max(0, Math.ceil(matches.length / ON_A_PAGE) - 1);
    this.state.sheet = Math.min(this.state.sheet, lastSheet);
    const start = this.state.sheet * ON_A_PAGE;

    this.cards = matches.slice(start, start + ON_A_PAGE).map((answer) => {
      const onChoice = (sentence) => {
        if (this.state.answer === answer.id && this.state.sentence === sentence) return;
        this.choose(answer.id, sentence);
        this.save();
      };
      return new AnswerCard(answer, this.contexts[answer.context], { scores: this.scores, rankedBy, shadedBy }, onChoice);
    });
    this.part("cards").replaceChildren(...this.cards.map((card) => card.element));
    this.showLegend(this.scores[shadedBy]);

    const range = `${thousands(start + 1)}–${thousands(start + this.cards.length)} of ${thousands(matches.length)}`;
    this.part("count").textContent = matches.length ? range : "No listed answer matches.";
    this.part("previous").disabled = this.state.sheet === 0;
    this.part("next").disabled = this.part("more").hidden = this.state.sheet === lastSheet;
  }

  showLegend(score) {
    const keys = score.shades.flatMap((name, index) => [" ", html("span", { style: bandStyle(BANDS[index]) }, name)]);
    this.part("legend").replaceChildren(`A sentence's ${score.title}:`, ...keys);
  }
}

new LongAnswerList(document.getElementById("long-answers"));
