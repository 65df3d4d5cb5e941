/** The entry points of the bundle. */

export { showCopy } from "./copy";
export { showServed } from "./served";
export { showWidget } from "./widget";
