//! Scales with round ticks.

/// Values beyond this are drawn at it, so that no span overflows.
const LARGEST: f64 = 1e300;
/// Positive values that differ by more than this factor get a logarithmic scale.
const WIDEST_LINEAR: f64 = 30.0;

pub(super) struct Axis {
    /// The ends, as logarithms if `is_logarithmic`.
    low: f64,
    high: f64,
    pub(super) is_logarithmic: bool,
    pub(super) ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Makes an axis that ends exactly at `low` and `high`, which must differ. Its ticks are whole numbers.
    pub(super) fn counting(low: f64, high: f64) -> Self {
        Self::linear(low, high, round_step((high - low) / 6.0).max(1.0))
    }

    pub(super) fn from_zero(high: f64) -> Self {
        Self::rounded(0.0, if high > 0.0 { high } else { 1.0 })
    }

    pub(super) fn fitting(low: f64, high: f64) -> Self {
        match low >= 1.0 / LARGEST && high / low > WIDEST_LINEAR {
            true => Self::logarithmic(low.min(LARGEST / WIDEST_LINEAR), high.min(LARGEST)),
            false => Self::rounded(low, high),
        }
    }

    /// Returns a value's position on the axis, from 0 to 100.
    pub(super) fn percent(&self, value: f64) -> f64 {
        let value = if self.is_logarithmic { value.log10() } else { value };
        (100.0 * (value - self.low) / (self.high - self.low)).clamp(0.0, 100.0)
    }

    fn rounded(low: f64, high: f64) -> Self {
        let low = low.clamp(-LARGEST, LARGEST);
        let high = high.clamp(-LARGEST, LARGEST);
        let size = low.abs().max(high.abs());
        let (low, high) = match size {
            _ if size < 1.0 / LARGEST => (0.0, 1.0),
            _ if high - low < size * 1e-3 => (low - size * 0.1, high + size * 0.1),
            _ => (low, high),
        };
        let step = round_step((high - low) / 5.0);
        Self::linear((low / step + 1e-9).floor() * step, (high / step - 1e-9).ceil() * step, step)
    }

    fn linear(low: f64, high: f64, step: f64) -> Self {
        let multiples = (low / step - 1e-6).ceil() as i64..=(high / step + 1e-6).floor() as i64;
        let values = multiples.map(|multiple| multiple as f64 * step);
        let ticks = values.map(|value| (value, label(value, step, low.abs().max(high.abs())))).collect();
        Self { low, high, is_logarithmic: false, ticks }
    }

    fn logarithmic(low: f64, high: f64) -> Self {
        let decades = high.log10() - low.log10();
        let low = low.log10() - decades * 0.04;
        let high = high.log10() + decades * 0.04;
        let factors: &[f64] = if decades < 2.5 { &[1.0, 2.0, 5.0] } else { &[1.0] };
        let stride = (decades / 6.0).ceil() as i32;
        let powers = (low.floor() as i32..=high.ceil() as i32).filter(|power| power % stride == 0);
        let values = powers.flat_map(|power| factors.iter().map(move |factor| factor * 10_f64.powi(power)));
        let shown = values.filter(|value| (low..=high).contains(&value.log10()));
        let ticks = shown.map(|value| (value, label(value, value, value))).collect();
        Self { low, high, is_logarithmic: true, ticks }
    }
}

/// Returns the least of 1, 2 or 5 times a power of ten that reaches `least`.
fn round_step(least: f64) -> f64 {
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|step| *step >= least)
        .unwrap_or(10.0 * power)
}

/// Formats a tick with the digits that tell ticks `step` apart, in a unit that suits an axis up to `size`.
fn label(value: f64, step: f64, size: f64) -> String {
    let power = |value: f64| (value.abs().log10() + 1e-9).floor();
    let (unit, suffix) = match power(size) {
        _ if value == 0.0 => return "0".to_owned(),
        -3.0..4.0 => (1.0, ""),
        4.0..6.0 => (1e3, "k"),
        6.0..9.0 => (1e6, "M"),
        9.0..12.0 => (1e9, "G"),
        _ => return format!("{value:.*e}", (power(value) - power(step)) as usize),
    };
    format!("{:.*}{suffix}", -power(step / unit) as usize, value / unit)
}
