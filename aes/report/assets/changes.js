// What differs between two lists: the steps of two trials, or the words of two texts.

const MOST_COMPARISONS = 16e6;
const CONTEXT = 80;
// It parts no emoji and no letter from its accents, and finds the words of a script that has no spaces.
const WORDS = new Intl.Segmenter("en", { granularity: "word" });

/** Pairs of indexes `[old, now]`, in order, by the longest common subsequence. One that has no partner is with null. */
function align(old, now) {
  let start = 0;
  while (start < old.length && start < now.length && old[start] === now[start]) start++;
  let tail = 0;
  while (start + tail < Math.min(old.length, now.length) && old.at(-1 - tail) === now.at(-1 - tail)) tail++;
  const height = old.length - start - tail;
  const width = now.length - start - tail;
  // Past the limit, the whole middle counts as changed.
  const canCompare = height * width <= MOST_COMPARISONS;
  const longest = new Uint16Array(canCompare ? (height + 1) * (width + 1) : 0);
  const at = (row, column) => row * (width + 1) + column;
  for (let row = canCompare ? height - 1 : -1; row >= 0; row--) {
    for (let column = width - 1; column >= 0; column--) {
      const without = Math.max(longest[at(row + 1, column)], longest[at(row, column + 1)]);
      longest[at(row, column)] =
        old[start + row] === now[start + column] ? longest[at(row + 1, column + 1)] + 1 : without;
    }
  }
  const pairs = Array.from({ length: start }, (_, index) => [index, index]);
  for (let row = 0, column = 0; row < height || column < width;) {
    const bothLeft = row < height && column < width;
    const skipsOld = bothLeft ? !(longest[at(row + 1, column)] < longest[at(row, column + 1)]) : row < height;
    if (bothLeft && old[start + row] === now[start + column]) pairs.push([start + row++, start + column++]);
    else if (skipsOld) pairs.push([start + row++, null]);
    else pairs.push([null, start + column++]);
  }
  for (let left = tail; left > 0; left--) pairs.push([old.length - left, now.length - left]);
  return pairs;
}

/** Put each stretch of an element's text in a new element. Stretches are in order, and each has a `start` and an `end`. */
function wrap(element, stretches, selector) {
  let offset = 0;
  let next = 0;
  for (let node of textNodesOf(element)) {
    const end = offset + node.length;
    while (offset < end && stretches[next]?.start < end) {
      const start = Math.max(stretches[next].start, offset);
      const inside = node.splitText(start - offset);
      offset = Math.min(stretches[next].end, end);
      node = inside.splitText(offset - start);
      node.before(make(selector, inside));
      if (offset === stretches[next].end) next++;
    }
    offset = end;
  }
}

/** Put the words that the other element lacks in `del` and `ins`. Returns each one's stretches of unchanged words. */
function markChanges(...elements) {
  const sides = elements.map((element) => Array.from(WORDS.segment(element.textContent), (word) => word.segment));
  const pairs = align(...sides);
  return ["del", "ins"].map((tag, side) => {
    const words = pairs.filter((pair) => pair[side] !== null);
    const stretches = [];
    words.forEach((pair, index) => {
      const word = sides[side][pair[side]];
      const isBetweenChanges = word === " " && words[index - 1]?.includes(null) && words[index + 1]?.includes(null);
      const isChanged = pair.includes(null) || Boolean(isBetweenChanges);
      const start = stretches.at(-1)?.end ?? 0;
      if (stretches.at(-1)?.isChanged === isChanged) stretches.at(-1).end += word.length;
      else stretches.push({ isChanged, start, end: start + word.length });
    });
    const changed = stretches.filter((stretch) => stretch.isChanged);
    wrap(elements[side], changed, tag);
    return stretches.filter((stretch) => !stretch.isChanged);
  });
}

/** Hide the middle of each long stretch behind a button, so that a change at the end of a long line is in sight. */
function hideUnchanged(element, stretches) {
  const long = stretches.filter(({ start, end }) => end - start > 4 * CONTEXT);
  const words = WORDS.segment(element.textContent);
  const wordAt = (offset) => words.containing(offset).index;
  const middles = long.map(({ start, end }) => ({ start: wordAt(start + CONTEXT), end: wordAt(end - CONTEXT) }));
  const hidden = middles.filter(({ start, end }) => start < end);
  wrap(element, hidden, "span.unchanged");
  for (const middle of element.querySelectorAll(".unchanged")) {
    const label = `Show ${count(middle.textContent.length, "unchanged character")}`;
    const gap = button(".gap", show, { "aria-label": label, title: label });
    function show() {
      middle.hidden = false;
      gap.remove();
    }
    middle.hidden = true;
    middle.before(gap);
  }
}

/**
 * Lines, of which those that start with "- " or "+ " are a diff. A `file:line` may come before the sign.
 * Where some lines take the place of as many others, their changed words are marked.
 */
function markedDiff(text) {
  let signs = "";
  const lines = text.split("\n").map((line) => {
    const [, start, sign = " ", rest] = line.match(/^((?:[^-+].*?:\d+ {2})??([-+]) )(.*)$/s) ?? [];
    signs += sign;
    if (!start) return make("span.line", line);
    return make(`span.line.${sign === "-" ? "minus" : "plus"}`, make("span.sign", start), make("bdi", rest));
  });
  for (const { 1: removed, 2: added = "", index } of signs.matchAll(/(-+)(\++)?/g)) {
    if (removed.length !== added.length) continue;
    for (let at = index; at < index + removed.length; at++) {
      const pair = [lines[at].lastChild, lines[at + removed.length].lastChild];
      markChanges(...pair).forEach((unchanged, side) => hideUnchanged(pair[side], unchanged));
    }
  }
  return make("pre.lines", lines);
}
