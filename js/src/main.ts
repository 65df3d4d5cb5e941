export { showCopy } from "./copy";
export { showWidget } from "./widget";
