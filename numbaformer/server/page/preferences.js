// The language and the theme are the browser's, until the visitor chooses others.
import { $ } from "./dom.js";
import { language, named, setLanguage } from "./words.js";

const darkness = matchMedia("(prefers-color-scheme: dark)");

function stored(name) {
  try {
    return localStorage.getItem(`numbaformer.${name}`);
  } catch {
    return null; // the browser forbids storage
  }
}

function store(name, value) {
  try {
    localStorage.setItem(`numbaformer.${name}`, value);
  } catch {
    // The choice then lasts until the page is closed.
  }
}

function useLanguage(tag) {
  const isChinese = tag.startsWith("zh");
  setLanguage(isChinese ? "zh-Hans" : "en");
  Object.assign(
    $("language"),
    isChinese ? { textContent: "English", lang: "en" } : { textContent: "中文", lang: "zh-Hans" },
  );
}

function useTheme(theme) {
  document.documentElement.dataset.theme = theme;
  $("theme").ariaPressed = theme === "dark";
}

export function offerPreferences() {
  useLanguage(stored("language") ?? navigator.language);
  $("language").onclick = () => {
    useLanguage(language() === "en" ? "zh" : "en");
    store("language", language());
  };

  darkness.onchange = () => useTheme(stored("theme") ?? (darkness.matches ? "dark" : "light"));
  darkness.onchange();
  named($("theme"), "Dark theme").onclick = () => {
    const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
    useTheme(theme);
    store("theme", theme);
  };
}
