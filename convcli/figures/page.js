// A notebook may hold several figures, and runs this once for each.
document.querySelectorAll(".convcli-figure:not([data-ready])").forEach((root) => {
  root.dataset.ready = "";
  const find = (selector) => root.querySelector(selector);
  const data = JSON.parse(find("script[type='application/json']").textContent);
  const animation = data.steps.slice(0, data.animated);
  const boxes = [...root.querySelectorAll("[data-key]")];
  const finalTexts = boxes.map((box) => box.textContent);
  const pages = [...root.querySelectorAll("[data-page]")];
  const pageCount = new Set(pages.map((page) => page.dataset.page)).size;
  const working = find(".working");

  let current = data.still;
  let isStepping = false; // Until the first step is taken, every result is filled in.
  let pointed = null;
  let shownPage = Number(find("[data-page]:not(.turned-away)")?.dataset.page ?? 0);
  let timer = null;

  function say(sentences) {
    working.replaceChildren();
    for (const sentence of sentences) {
      const paragraph = working.appendChild(document.createElement("p"));
      for (const [text, role] of sentence) {
        const span = paragraph.appendChild(document.createElement("span"));
        span.textContent = text;
        if (role) span.dataset.role = role;
        if (role && text.length < 20) span.style.whiteSpace = "nowrap"; // A number or a name stays on one line.
      }
    }
    // The area never shrinks, because that could scroll another box under the pointer.
    working.style.minHeight = `${working.offsetHeight}px`;
    root.style.setProperty("--working-height", working.style.minHeight);
    working.scrollTop = working.scrollHeight; // If not all lines fit, the one with the result is in view.
  }

  function show(step, texts) {
    const lit = new Set(step.lit);
    boxes.forEach((box, index) => {
      const key = Number(box.dataset.key);
      box.classList.toggle("lit", lit.has(key));
      box.classList.toggle("winner", step.winner.includes(key));
      box.classList.toggle("pointed", box === pointed);
      if (key in step.letters) box.dataset.letter = step.letters[key];
      else delete box.dataset.letter;
      const text = texts[key] ?? finalTexts[index];
      if (box.textContent !== text) box.textContent = text;
    });
    find(".caption").textContent = step.caption || (pointed ? "" : "final result");
    say(step.working);
  }

  function showCurrent() {
    const texts = {};
    if (isStepping) {
      animation.forEach((step) => Object.keys(step.writes).forEach((key) => (texts[key] = "")));
      animation.slice(0, current + 1).forEach((step) => Object.assign(texts, step.writes));
    }
    pointed = null;
    show(data.steps[current], texts);
  }

  function turnTo(number) {
    shownPage = (number + pageCount) % pageCount;
    pages.forEach((page) => page.classList.toggle("turned-away", Number(page.dataset.page) !== shownPage));
    find(".page-number").textContent = `page ${shownPage + 1} of ${pageCount}`;
  }

  function turnToWhatIsLit() {
    const numbers = pages.filter((page) => page.querySelector(".lit")).map((page) => Number(page.dataset.page));
    if (numbers.length && !numbers.includes(shownPage)) turnTo(numbers[0]);
  }

  function point(box) {
    pointed = box;
    show(data.steps[data.explanations[box.dataset.key]], {});
    turnToWhatIsLit();
  }

  function goTo(index) {
    current = (index + animation.length) % animation.length;
    isStepping = true;
    showCurrent();
    turnToWhatIsLit();
  }

  // A still picture of finished sums is not a step of the animation, so the next step is the first.
  const isAtStep = () => current < animation.length;
  const goForward = () => goTo(isAtStep() ? current + 1 : 0);

  function pause() {
    clearInterval(timer);
    timer = null;
    find("[data-do=play]").textContent = "Play";
  }

  function play() {
    goTo(isAtStep() ? current : 0);
    timer = setInterval(goForward, data.stepMilliseconds);
    find("[data-do=play]").textContent = "Pause";
  }

  const commands = {
    previous: () => goTo(isAtStep() ? current - 1 : -1),
    next: goForward,
    first: () => goTo(0),
    last: () => goTo(-1),
    earlier: () => turnTo(shownPage - 1),
    later: () => turnTo(shownPage + 1),
    play,
  };

  function run(command) {
    const wasPlaying = timer !== null;
    pause();
    if (command !== "play" || !wasPlaying) commands[command]();
  }

  function moveFocus(box, across, down) {
    const panel = [...box.closest(".panel").querySelectorAll("[data-key]")];
    const line = down ? panel.filter((other) => other.cellIndex === box.cellIndex) : panel;
    const neighbour = line[line.indexOf(box) + across + down] ?? box;
    const page = neighbour.closest("[data-page]");
    if (page) turnTo(Number(page.dataset.page)); // What is hidden cannot take the focus.
    neighbour.focus();
  }

  const keys = { ArrowLeft: "previous", ArrowRight: "next", Home: "first", End: "last", " ": "play" };
  const moves = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

  function onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === " " && event.target.matches("button")) return; // Tab led here, so space presses the button.
    if (boxes.includes(event.target) && event.key in moves) {
      moveFocus(event.target, ...moves[event.key]);
    } else if (event.key === "Escape") {
      root.focus({ preventScroll: true });
      turnToWhatIsLit();
    } else if (event.key in keys) {
      run(keys[event.key]);
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  }

  // Tab stops once in each table, at the box that had the focus last.
  function makeTabStop(box) {
    for (const other of box.closest("table").querySelectorAll("[data-key]")) other.tabIndex = other === box ? 0 : -1;
  }

  root.querySelectorAll("table").forEach((table) => makeTabStop(table.querySelector("[data-key]")));
  root.querySelectorAll("button").forEach((button) => {
    button.addEventListener("click", (event) => {
      if (event.detail) root.focus({ preventScroll: true }); // After a click, space must play and not press again.
      run(button.dataset.do);
    });
  });
  root.addEventListener("focusin", ({ target }) => {
    if (boxes.includes(target)) {
      pause();
      makeTabStop(target);
      point(target);
      if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
    } else if (pointed) {
      showCurrent();
    }
  });

  // While the animation plays, the pointer may cross the boxes on its way to Pause.
  find(".board").addEventListener("pointermove", ({ target }) => {
    if (timer === null && target !== pointed && target.matches("[data-key]")) point(target);
  });
  find(".board").addEventListener("pointerleave", (event) => {
    if (!pointed || pointed.matches(":focus-visible") || event.pointerType === "touch") return;
    showCurrent();
    turnToWhatIsLit();
  });

  // In someone else's page, the keys belong to the figure only while it has the focus.
  const isWholePage = document.head.querySelector("meta[name=generator][content=convcli]") !== null;
  (isWholePage ? document : root).addEventListener("keydown", onKey);
  window.addEventListener("resize", () => (working.style.minHeight = ""));
  if (pageCount) turnTo(shownPage);
  showCurrent();
});
