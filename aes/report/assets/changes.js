// What differs between two lists: the steps of two trials, or the words of two texts.

const MOST_COMPARISONS = 16e6;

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

/** Both texts as lists of nodes, in which the words that the other lacks are in `del` and `ins`. */
function changedWords(oldText, nowText) {
  // A word of a script that has no spaces is one character.
  const WORD = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}]|[\p{L}\p{M}\p{N}_]+|\s+|./gsu;
  const sides = [oldText, nowText].map((text) => text.match(WORD) ?? []);
  const pairs = align(...sides);
  return ["del", "ins"].map((tag, side) => {
    const words = pairs.filter((pair) => pair[side] !== null);
    const stretches = [];
    words.forEach((pair, index) => {
      const word = sides[side][pair[side]];
      const isBetweenChanges = word === " " && words[index - 1]?.includes(null) && words[index + 1]?.includes(null);
      const isChanged = pair.includes(null) || Boolean(isBetweenChanges);
      if (stretches.at(-1)?.isChanged === isChanged) stretches.at(-1).text += word;
      else stretches.push({ isChanged, text: word });
    });
    return stretches.map(({ isChanged, text }) => (isChanged ? make(tag, text) : text));
  });
}

/** The lines of a diff. Where one line takes the place of one other, its changed words are marked. */
function markedDiff(text) {
  const lines = text.split("\n");
  const element = diffLines(lines);
  const has = (index, sign) => lines[index]?.startsWith(sign);
  lines.forEach((line, index) => {
    if (!has(index, "- ") || !has(index + 1, "+ ") || has(index - 1, "- ") || has(index + 2, "+ ")) return;
    const [old, now] = changedWords(line.slice(2), lines[index + 1].slice(2));
    element.children[index].lastChild.replaceWith(make("bdi", old));
    element.children[index + 1].lastChild.replaceWith(make("bdi", now));
  });
  return element;
}
