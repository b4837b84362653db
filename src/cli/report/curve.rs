//! A curve of any length in bounded memory.
//!
//! Neighbouring points are merged into buckets. Each keeps its extremes, so no spike is lost.

const MOST_BUCKETS: usize = 400;

#[derive(Clone, Copy)]
pub(super) struct Bucket {
    points: u64,
    /// The total weight of the finite points. If it is 0, the next four fields mean nothing.
    weight: f64,
    /// The position of `mean`.
    pub(super) x: f64,
    pub(super) mean: f64,
    pub(super) lowest: (f64, f64),
    pub(super) highest: (f64, f64),
    /// The position of the first value that is not finite.
    pub(super) not_finite: Option<f64>,
}

impl Bucket {
    pub(super) fn has_value(&self) -> bool {
        self.weight > 0.0
    }

    fn merge(self, next: Self) -> Self {
        let points = self.points + next.points;
        let not_finite = self.not_finite.or(next.not_finite);
        if !self.has_value() || !next.has_value() {
            return Self { points, not_finite, ..if self.has_value() { self } else { next } };
        }
        let weight = self.weight + next.weight;
        let mix = |own: f64, other: f64| own * (self.weight / weight) + other * (next.weight / weight);
        let lowest = if next.lowest.1 < self.lowest.1 { next.lowest } else { self.lowest };
        let highest = if next.highest.1 > self.highest.1 { next.highest } else { self.highest };
        let mean = mix(self.mean, next.mean).clamp(lowest.1, highest.1);
        Self { points, weight, x: mix(self.x, next.x), mean, lowest, highest, not_finite }
    }
}

#[derive(Default)]
pub(super) struct Curve {
    pub(super) buckets: Vec<Bucket>,
    /// A full bucket has 2 to this power points.
    halvings: u32,
}

impl Curve {
    pub(super) fn add(&mut self, x: u64, y: f64) {
        self.add_weighted(x, y, 1);
    }

    /// Adds a point. Points must come in the order of `x`.
    pub(super) fn add_weighted(&mut self, x: u64, y: f64, weight: u64) {
        let x = x as f64;
        let (weight, not_finite) = if y.is_finite() { (weight.max(1) as f64, None) } else { (0.0, Some(x)) };
        let point = Bucket { points: 1, weight, x, mean: y, lowest: (x, y), highest: (x, y), not_finite };
        match self.buckets.last_mut() {
            Some(last) if last.points < 1 << self.halvings => *last = last.merge(point),
            _ => {
                if self.buckets.len() == MOST_BUCKETS {
                    self.buckets = self.buckets.chunks(2).map(|pair| pair[0].merge(pair[1])).collect();
                    self.halvings += 1;
                }
                self.buckets.push(point);
            }
        }
    }

    pub(super) fn is_merged(&self) -> bool {
        self.halvings > 0
    }
}
