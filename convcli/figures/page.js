// A notebook may hold several figures, and runs this once for each.
document.querySelectorAll(".convcli-figure:not([data-ready])").forEach((root) => {
  root.dataset.ready = "";
  const data = JSON.parse(root.querySelector("script[type='application/json']").textContent);
  const boxes = [...root.querySelectorAll("[data-key]")];
  const pages = [...root.querySelectorAll("[data-page]")];
  const keyOf = (box) => Number(box.dataset.key);
  const pageOf = (box) => box.closest("[data-page]");
  const finalTexts = boxes.map((box) => box.lastChild.textContent);
  const animated = data.steps.slice(0, data.animated);
  let current = data.still;
  let isStepping = false;
  let timer = null;

  function svgElement(name, attributes) {
    const element = document.createElementNS(root.querySelector("svg").namespaceURI, name);
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
    return element;
  }

  function say(lines) {
    const { x, y, line, size } = data.working;
    const texts = lines.map((sentence, index) => {
      const text = svgElement("text", { x, y: y + index * line, "font-size": size });
      for (const [words, role] of sentence) {
        text.appendChild(svgElement("tspan", { class: role || "plain" })).textContent = words;
      }
      return text;
    });
    root.querySelector(".working").replaceChildren(...texts);
  }

  // The page of rows that holds the pointed box, or else most of what is lit.
  function turnPage(lit, pointed) {
    const numbers = boxes.filter((box) => pageOf(box) && lit.has(keyOf(box))).map((box) => pageOf(box).dataset.page);
    const count = (number) => numbers.filter((each) => each === number).length;
    const shown = (pointed && pageOf(pointed)?.dataset.page) ?? [...new Set(numbers)].sort((a, b) => count(b) - count(a))[0];
    if (shown !== undefined) pages.forEach((page) => page.toggleAttribute("hidden", page.dataset.page !== shown));
  }

  function show(step, texts, pointed) {
    const lit = new Set(step.terms.flat());
    boxes.forEach((box, index) => {
      box.classList.toggle("lit", lit.has(keyOf(box)));
      box.classList.toggle("winner", step.winner.includes(keyOf(box)));
      box.classList.toggle("pointed", box === pointed);
      box.lastChild.textContent = texts[keyOf(box)] ?? finalTexts[index];
    });
    turnPage(lit, pointed);
    say(step.working);
  }

  function showCurrent() {
    const texts = {};
    if (isStepping) {
      animated.forEach((step) => Object.keys(step.writes).forEach((key) => (texts[key] = "")));
      animated.slice(0, current + 1).forEach((step) => Object.assign(texts, step.writes));
    }
    show(data.steps[current], texts);
  }

  function point(box) {
    const key = keyOf(box);
    if (key in data.answers) return show(data.steps[data.answers[key]], {}, box);
    const steps = data.steps.filter((step) => step.terms.some((term) => term.includes(key)));
    const terms = steps.flatMap((step) => step.terms.filter((term) => term.includes(key)));
    const own = steps.filter((step) => animated.includes(step));
    const words = terms.length ? "Lit: where this goes, and what it meets on the way." : "No window that is shown reads this.";
    const working = own.length === 1 ? own[0].working : steps.length === 1 ? steps[0].working : [[[words, ""]]];
    show({ terms, working, winner: [] }, {}, box);
  }

  function go(index) {
    const fromStill = current >= animated.length && index > 0; // That picture is no step, so they begin.
    current = fromStill ? 0 : (index + animated.length) % animated.length;
    isStepping = true;
    showCurrent();
  }

  function play(wanted) {
    clearInterval(timer);
    timer = wanted ? setInterval(() => go(current + 1), 900) : null;
    root.querySelector("[data-do=play]").textContent = wanted ? "Pause" : "Play";
  }

  function neighbour(box, across, down) {
    const panel = boxes.filter((each) => each.dataset.panel === box.dataset.panel);
    const column = (each) => each.firstChild.getAttribute("x");
    const line = down ? panel.filter((each) => column(each) === column(box)) : panel;
    return line[line.indexOf(box) + across + down] ?? box;
  }

  const commands = {
    previous: () => (play(false), go(current - 1)),
    next: () => (play(false), go(current + 1)),
    first: () => (play(false), go(0)),
    last: () => (play(false), go(-1)),
    play: () => play(!timer),
  };
  const keys = { ArrowLeft: "previous", ArrowRight: "next", Home: "first", End: "last", " ": "play" };
  const moves = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

  root.querySelectorAll("button").forEach((button) => button.addEventListener("click", commands[button.dataset.do]));
  boxes.forEach((box, index) => {
    box.setAttribute("tabindex", box.dataset.panel === boxes[index - 1]?.dataset.panel ? -1 : 0);
    box.addEventListener("pointerenter", () => (play(false), point(box)));
    box.addEventListener("focus", () => (play(false), point(box)));
  });
  root.querySelector("svg").addEventListener("pointerleave", (event) => event.pointerType === "touch" || showCurrent());
  root.addEventListener("focusin", (event) => boxes.includes(event.target) || showCurrent());
  root.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (boxes.includes(event.target) && event.key in moves) {
      const next = neighbour(event.target, ...moves[event.key]);
      pageOf(next)?.removeAttribute("hidden"); // What is hidden cannot take the focus.
      event.target.setAttribute("tabindex", -1);
      next.setAttribute("tabindex", 0);
      next.focus();
    } else if (event.key === "Escape") {
      root.focus();
    } else if (event.key in keys && !(event.key === " " && event.target.matches("button"))) {
      commands[keys[event.key]]();
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  });
  if (root.parentElement === document.body) root.focus({ preventScroll: true });
});
