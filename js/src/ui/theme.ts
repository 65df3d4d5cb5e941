/** The one palette, and which of its two forms the page around us calls for. */

const LIGHT = {
  name: "light",
  page: "#f5f6f8",
  card: "#ffffff",
  border: "#dde1e7",
  grid: "#eceff3",
  text: "#1b2230",
  muted: "#5d6779",
  accent: "#0b6bcb",
  good: "#0a7d5a",
  warning: "#a15c00",
  error: "#cf2440",
  frozen: "#aab2c0",
  // After Okabe and Ito's and Paul Tol's sets, which stay apart under colour blindness.
  lines: "#0b6bcb #e07b00 #009e73 #cc5fa0 #4db3e6 #5b3fa8 #a39200 #882255 #3a4454 #9c6644",
};

const DARK: Theme = {
  name: "dark",
  page: "#14171c",
  card: "#1c2027",
  border: "#313743",
  grid: "#282d37",
  text: "#e4e8ef",
  muted: "#98a2b3",
  accent: "#5aa9f7",
  good: "#3fcf9f",
  warning: "#f0b04a",
  error: "#ff6b81",
  frozen: "#929aa8",
  lines: "#5aa9f7 #f5a33c #2fc79a #e58bc0 #a5e3f5 #a48af0 #e0d24a #d1557f #d5dae3 #c08f6b",
};

export type Theme = typeof LIGHT;

export const FONT = 'system-ui, -apple-system, "Segoe UI", Roboto, "Liberation Sans", sans-serif';

/** The colour of the `index`th line. Past the end of the palette, lines are dashed too. */
export function linePaint(theme: Theme, index: number, always = false) {
  const colors = theme.lines.split(" ");
  const dashed = always || Math.floor(index / colors.length) % 2 === 1;
  return { color: colors[index % colors.length] ?? theme.accent, dashed };
}

/** `color`, which is #rrggbb, with an opacity. */
export function faded(color: string, opacity: number): string {
  const alpha = Math.round(opacity * 255).toString(16);
  return color + alpha.padStart(2, "0");
}

const DARK_SYSTEM = "(prefers-color-scheme: dark)";
const DARK_HOSTS = [
  'body[data-jp-theme-light="false"]',
  "body.vscode-dark",
  "body.vscode-high-contrast:not(.vscode-high-contrast-light)",
  "body.dark",
  'html[theme="dark"]',
  'html[data-theme="dark"]',
].join();

export function currentTheme(): Theme {
  // A notebook's theme does not follow the system's, so only a page of our own asks for that.
  const ownPage = document.documentElement.hasAttribute("data-nbmonitor-page");
  const dark = document.querySelector(DARK_HOSTS) || (ownPage && matchMedia(DARK_SYSTEM).matches);
  return dark ? DARK : LIGHT;
}

export function watchTheme(onChange: () => void, signal: AbortSignal): void {
  const observer = new MutationObserver(onChange);
  const attributeFilter = ["class", "theme", "data-theme", "data-jp-theme-light"];
  observer.observe(document.body, { attributeFilter });
  observer.observe(document.documentElement, { attributeFilter });
  matchMedia(DARK_SYSTEM).addEventListener("change", onChange, { signal });
  signal.addEventListener("abort", () => observer.disconnect());
}

export function applyTheme(root: HTMLElement, theme: Theme): void {
  const { name, lines: _, ...colors } = theme;
  for (const [role, color] of Object.entries(colors))
    root.style.setProperty(`--nbm-${role}`, color);
  root.style.colorScheme = root.dataset.theme = name;
  root.style.fontFamily = FONT;
}
