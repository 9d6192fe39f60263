// The contour editor on the enlarged image: rendering, and pointer and keyboard editing.
import { $, $$ } from "./common.js";
import * as contours from "./contours.js";

// In thousandths of the crop box's side length.
const HIT_RADIUS = 22;
const HANDLE_SIZE = 15;
const NUDGE_STEP = 2.5;
const LEADER_LENGTH = 42;
// Each handle is [axis, side].
const HANDLES = [
  [1, -1],
  [1, 1],
  [0, -1],
  [0, 1],
];

export function getSvgPoint(event, svg) {
  const inverse = svg.getScreenCTM().inverse();
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(inverse);
  return [x, y];
}

export class Editor {
  // The contour whose handles are shown: "disc", "cup" or null.
  selectedKind = null;
  // Overrides of the stored decision (`method`, `disc`, `cup`), sent unchanged as the request body.
  changes = {};
  #undoStack = [];
  #redoStack = [];
  #drag = null;
  // The cup that the server measured, clipped to the disc.
  #clippedCup = null;

  constructor(svg, stored, onChange) {
    Object.assign(this, { svg, stored, onChange, unit: stored.square[2] / 1000 });
    svg.addEventListener("pointerdown", (event) => event.button || this.#startDrag(event));
    svg.addEventListener("pointermove", (event) => this.#onPointerMove(getSvgPoint(event, svg)));
    svg.addEventListener("lostpointercapture", () => {
      this.#drag = null;
      this.render();
    });
    for (const badge of $$(".badge", svg)) {
      const contour = stored.candidates[badge.parentNode.dataset.method];
      const angle = -2.75 + 0.27 * badge.dataset.number;
      const [x, y] = contours.findPointAtAngle(contour, angle);
      const [leaderX, leaderY] = [LEADER_LENGTH * Math.cos(angle), LEADER_LENGTH * Math.sin(angle)];
      const transform = `translate(${x} ${y}) scale(${1.2 * this.unit}) translate(${leaderX} ${leaderY})`;
      badge.setAttribute("transform", transform);
      $("line", badge).setAttribute("x2", -leaderX);
      $("line", badge).setAttribute("y2", -leaderY);
    }
    this.render();
  }

  get isChanged() {
    return Object.keys(this.changes).length > 0;
  }

  get method() {
    return this.changes.disc ? null : (this.changes.method ?? this.stored.method);
  }

  get disc() {
    return this.changes.disc ?? this.stored.candidates[this.changes.method] ?? this.stored.disc;
  }

  get cup() {
    const clipped = this.#drag && this.selectedKind === "cup" ? null : this.#clippedCup;
    return this.disc && (clipped ?? this.changes.cup ?? this.stored.cup);
  }

  // If the `kind` contour does not exist yet, it is initialised as a circle.
  selectContour(kind) {
    this.selectedKind = kind;
    const [left, top, side] = this.stored.square;
    const defaults = {};
    if (kind && !this.disc) defaults.disc = contours.createCircle([left + side / 2, top + side / 2], side / 4);
    if (kind === "cup" && !this.changes.cup && !this.stored.cup) {
      const { centre, size } = contours.getBounds(defaults.disc ?? this.disc);
      defaults.cup = contours.createCircle(centre, size[1] / 5);
    }
    if (defaults.disc || defaults.cup) this.#setChanges({ ...this.changes, ...defaults });
    else this.#notifyChange();
  }

  // Applies the `changes` of a draft as the initial state, which `undo` does not go beyond.
  restoreChanges(changes) {
    this.#setChanges(changes, false);
  }

  useMethod(method) {
    const { disc, ...otherChanges } = this.changes;
    this.#setChanges({ ...otherChanges, method });
  }

  nudgeContour([x, y], isResize) {
    const contour = this[this.selectedKind];
    const step = NUDGE_STEP * this.unit;
    const newContour = isResize
      ? contours.stretchContour(contour, x ? 0 : 1, 0, (x - y) * step)
      : contours.translateContour(contour, [x * step, y * step]);
    if (contours.fitsInCropBox(newContour, this.stored.square))
      this.#setChanges({ ...this.#getVisibleChanges(), [this.selectedKind]: newContour });
  }

  undo() {
    this.#restoreState(this.#undoStack, this.#redoStack);
  }

  redo() {
    this.#restoreState(this.#redoStack, this.#undoStack);
  }

  reset() {
    this.selectedKind = null;
    if (this.isChanged) this.#setChanges({});
    else this.#notifyChange();
  }

  setClippedCup(cup) {
    this.#clippedCup = cup;
    this.render();
  }

  render() {
    for (const kind of ["disc", "cup"]) {
      const points = (this[kind] ?? []).join(" ");
      for (const polygon of $$(`.${kind} polygon`, this.svg)) polygon.setAttribute("points", points);
    }
    const side = HANDLE_SIZE * this.unit;
    const rects = this.#getHandles().map(({ position }) => {
      const rect = document.createElementNS(this.svg.namespaceURI, "rect");
      const attributes = { x: position[0] - side / 2, y: position[1] - side / 2, width: side, height: side };
      for (const [name, value] of Object.entries(attributes)) rect.setAttribute(name, value);
      return rect;
    });
    $("#handles").replaceChildren(...rects);
  }

  #restoreState(sourceStack, targetStack) {
    if (!sourceStack.length) return;
    targetStack.push(this.changes);
    this.#setChanges(sourceStack.pop(), false);
  }

  #setChanges(changes, isUndoable = true) {
    if (isUndoable) {
      this.#undoStack.push(this.changes);
      this.#redoStack = [];
    }
    this.changes = changes;
    this.#clippedCup = null;
    if (!this[this.selectedKind]) this.selectedKind = null;
    this.#notifyChange();
  }

  // Uses the clipped cup; otherwise its hidden part outside the disc could reappear after an edit.
  #getVisibleChanges() {
    return this.changes.cup ? { ...this.changes, cup: this.cup } : this.changes;
  }

  #notifyChange() {
    this.render();
    this.onChange();
  }

  #getHandles() {
    if (!this.selectedKind) return [];
    const { centre, size } = contours.getBounds(this[this.selectedKind]);
    return HANDLES.map(([axis, side]) => {
      return { axis, side, position: centre.with(axis, centre[axis] + (side * size[axis]) / 2) };
    });
  }

  // Returns the contour `kind`, the `transform` and the `cursor` of a drag from `point`, or null.
  #hitTest(point) {
    if (!this.stored.editable || document.body.matches(".pointing, .bare")) return null;
    const hitRadius = HIT_RADIUS * this.unit;
    const handle = this.#getHandles().find(({ position }) => contours.getDistance(position, point) < hitRadius);
    if (handle) {
      const { axis, side } = handle;
      const transform = (contour, delta) => contours.stretchContour(contour, axis, side, delta[axis]);
      return { kind: this.selectedKind, transform, cursor: axis ? "ns-resize" : "ew-resize" };
    }
    const getDistance = (kind) => (this[kind] ? Math.abs(contours.getRadialOffset(this[kind], point)) : Infinity);
    const nearest = getDistance("cup") <= getDistance("disc") ? "cup" : "disc";
    const kind = [this.selectedKind, nearest].find((candidate) => getDistance(candidate) < hitRadius);
    if (kind)
      return { kind, transform: (contour, delta) => contours.deformContour(contour, point, delta), cursor: "grab" };
    const isInside = this.selectedKind && contours.getRadialOffset(this[this.selectedKind], point) < 0;
    return isInside ? { kind: this.selectedKind, transform: contours.translateContour, cursor: "move" } : null;
  }

  #startDrag(event) {
    const origin = getSvgPoint(event, this.svg);
    const target = this.#hitTest(origin);
    if (!target) return;
    this.svg.setPointerCapture(event.pointerId);
    this.selectContour(target.kind);
    this.#drag = {
      ...target,
      origin,
      contour: this[target.kind],
      baseChanges: this.#getVisibleChanges(),
      isFirstMove: true,
    };
  }

  #onPointerMove(point) {
    if (!this.#drag) {
      this.svg.style.cursor = this.#hitTest(point)?.cursor ?? "";
      return;
    }
    const { kind, transform, origin, contour, baseChanges, isFirstMove } = this.#drag;
    // Movement below the drag threshold counts as a click.
    if (isFirstMove && contours.getDistance(point, origin) < NUDGE_STEP * this.unit) return;
    const newContour = transform(contour, [point[0] - origin[0], point[1] - origin[1]]);
    if (!contours.fitsInCropBox(newContour, this.stored.square)) return;
    this.#drag.isFirstMove = false;
    this.#setChanges({ ...baseChanges, [kind]: newContour }, isFirstMove);
  }
}
