/** Buttons and inputs. */

import { type Child, changeDetector, el, fill, set } from "./dom";

export function button(classes: string, onClick: () => void, ...children: Child[]) {
  const element = set(el("button", classes, ...children), { type: "button" });
  element.addEventListener("click", onClick);
  return element;
}

export function searchBox(label: string, onInput: (text: string) => void): HTMLInputElement {
  const input = set(el("input", "search"), {
    type: "search",
    placeholder: label,
    "aria-label": label,
    spellcheck: false,
  });
  input.addEventListener("input", () => onInput(input.value));
  return input;
}

export function slider(label: string, onInput: (position: number) => void): HTMLInputElement {
  const input = set(el("input", "slider"), { type: "range", min: 0, "aria-label": label });
  input.addEventListener("input", () => onInput(input.valueAsNumber));
  return input;
}

export interface Option<Value> {
  value: Value;
  label: string;
  disabled?: boolean;
  /** In a menu, the heading that it stands under. */
  group?: string;
}

/** A row of buttons of which one is pressed. */
export class Segments<Value extends string> {
  readonly element: HTMLElement;
  readonly #buttons = new Map<Value, HTMLButtonElement>();

  constructor(label: string, options: Option<Value>[], onChoose: (value: Value) => void) {
    for (const { value, label } of options) {
      const press = () => onChoose(value);
      this.#buttons.set(value, button("", press, label));
    }
    this.element = el("div", "segments", ...this.#buttons.values());
    set(this.element, { role: "group", "aria-label": label });
  }

  update(chosen: Value, available = (_: Value) => true): void {
    for (const [value, element] of this.#buttons) {
      set(element, { "aria-pressed": value === chosen });
      element.disabled = !available(value);
    }
  }
}

export class Menu<Value extends string> {
  readonly element = el("select", "menu");
  readonly #changed = changeDetector();

  constructor(label: string, onChoose: (value: Value) => void) {
    set(this.element, { "aria-label": label });
    this.element.addEventListener("change", () => onChoose(this.element.value as Value));
  }

  update(options: Option<Value>[], chosen: Value): void {
    if (!this.#changed(JSON.stringify(options), chosen)) return;
    const items = (group: string | undefined) =>
      options
        .filter((option) => option.group === group)
        .map(({ value, label, disabled }) =>
          set(el("option", "", label), { value, disabled: disabled ? "" : undefined }),
        );
    const groups = [...new Set(options.map(({ group }) => group))].flatMap((label): Child[] =>
      label ? [set(el("optgroup", "", ...items(label)), { label })] : items(label),
    );
    fill(this.element, ...groups);
    this.element.value = chosen;
  }
}
