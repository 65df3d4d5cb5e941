/** The entry points of the bundle. */

export { showComparison } from "./comparison-widget";
export { showCopy } from "./copy";
export { showServed } from "./served";
export { showWidget } from "./widget";
