// Transforms of a contour, a list of [x, y] in image pixels. Nothing is measured here:
// the server computes the CDR, both during a drag and for the decision.

const CIRCLE_POINT_COUNT = 96;
// Standard deviation of the Gaussian falloff of a deformation along the contour.
const DEFORM_SIGMA_RAD = 0.5;

export function getBounds(contour) {
  const [xs, ys] = [0, 1].map((axis) => contour.map((point) => point[axis]));
  const min = [Math.min(...xs), Math.min(...ys)];
  const max = [Math.max(...xs), Math.max(...ys)];
  const centre = min.map((value, axis) => (value + max[axis]) / 2);
  return { min, max, centre, size: max.map((value, axis) => value - min[axis]) };
}

export const getDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

export function toPolar(point, centre) {
  return [Math.atan2(point[1] - centre[1], point[0] - centre[0]), getDistance(point, centre)];
}

const getAngleDifference = (a, b) => Math.atan2(Math.sin(a - b), Math.cos(a - b));

export function findPointAtAngle(contour, angle) {
  const { centre } = getBounds(contour);
  const getAngleError = (point) => Math.abs(getAngleDifference(toPolar(point, centre)[0], angle));
  return contour.reduce((best, point) => (getAngleError(point) < getAngleError(best) ? point : best));
}

// Positive if `point` is outside `contour`, negative if inside.
export function getRadialOffset(contour, point) {
  const { centre } = getBounds(contour);
  const [angle, radius] = toPolar(point, centre);
  return radius - getDistance(findPointAtAngle(contour, angle), centre);
}

export function createCircle([x, y], radius) {
  const angles = Array.from({ length: CIRCLE_POINT_COUNT }, (_, i) => (2 * Math.PI * i) / CIRCLE_POINT_COUNT);
  return angles.map((angle) => [x + radius * Math.cos(angle), y + radius * Math.sin(angle)]);
}

export const translateContour = (contour, delta) => contour.map(([x, y]) => [x + delta[0], y + delta[1]]);

// Moves `side` (-1 is top or left) by `delta` along `axis`. If `side` is 0, both sides move outwards.
export function stretchContour(contour, axis, side, delta) {
  const { centre, size } = getBounds(contour);
  const anchor = centre[axis] - (side * size[axis]) / 2;
  const factor = Math.max(0, 1 + ((side || 2) * delta) / size[axis]);
  return contour.map((point) => point.with(axis, anchor + (point[axis] - anchor) * factor));
}

// Displaces the points near `origin`. They move only radially, so the contour cannot self-intersect.
export function deformContour(contour, origin, delta) {
  const { centre } = getBounds(contour);
  const [originAngle] = toPolar(origin, centre);
  const radialDelta = delta[0] * Math.cos(originAngle) + delta[1] * Math.sin(originAngle);
  return contour.map((point) => {
    const [angle, radius] = toPolar(point, centre);
    const weight = Math.exp(-0.5 * (getAngleDifference(angle, originAngle) / DEFORM_SIGMA_RAD) ** 2);
    const newRadius = Math.max(radius + weight * radialDelta, 0.2 * radius);
    return [centre[0] + newRadius * Math.cos(angle), centre[1] + newRadius * Math.sin(angle)];
  });
}

export function fitsInCropBox(contour, [left, top, side]) {
  const { min, max, size } = getBounds(contour);
  const isInside = min[0] >= left && min[1] >= top && max[0] <= left + side && max[1] <= top + side;
  return isInside && Math.min(...size) > side / 40;
}
