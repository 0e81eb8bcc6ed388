"use strict";
// Runs before anything is drawn, so that a remembered theme does not flash.
{
  const KEY = "aes-theme";
  const style = document.documentElement.style;
  // A browser may refuse storage to a file. The theme then lasts as long as the page.
  try {
    style.colorScheme = localStorage.getItem(KEY) ?? "";
  } catch {}
  addEventListener("click", (event) => {
    if (!event.target.closest("#theme")) return;
    const isDark = style.colorScheme
      ? style.colorScheme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
    try {
      localStorage.setItem(KEY, style.colorScheme);
    } catch {}
  });
}
