// Switches between the light and the dark theme, and remembers the choice.

const THEME_KEY = "mm-conformance-theme";

// Call `use` with the browser's storage. A sandboxed frame has none, and then forgets the choice.
function withStorage(use) {
  try {
    use(localStorage);
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
  }
}

function startTheme() {
  const style = document.documentElement.style;
  withStorage((storage) => (style.colorScheme = storage.getItem(THEME_KEY) ?? ""));
  byId("theme").addEventListener("click", () => {
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
    withStorage((storage) => storage.setItem(THEME_KEY, style.colorScheme));
  });
}
