//! Charts as inline SVG.
//!
//! Positions are percentages of the plot, so a chart takes any width while its text keeps its size.

use super::axis::Axis;
use super::curve::{Bucket, Curve};
use super::html::{count, counted, number, text};
use super::run::Run;

/// The numbers of colours and dashes in `style.css`.
const COLOURS: usize = 6;
const DASHES: usize = 3;
/// A curve with more points has no dot on each.
const MOST_DOTS: usize = 40;

/// Returns the classes that style a run's curves, and the one that its box in a legend hides.
fn classes(run: &Run) -> String {
    format!("run{} colour{} dash{}", run.index, run.index % COLOURS, run.index / COLOURS % DASHES)
}

/// Draws a sample of a run's line, and its name.
pub(super) fn key(run: &Run) -> String {
    format!(
        "<span class='key'><svg class='{}' aria-hidden='true'><path class='line' d='M0 5H24'/></svg>\
         <bdi>{}</bdi></span>",
        classes(run),
        text(&run.name)
    )
}

/// Draws a legend, in which each run's box shows and hides its curves in the same section.
pub(super) fn legend(runs: &[Run]) -> String {
    let entry = |run: &Run| {
        format!("<label><input type='checkbox' class='box{}' checked>{}</label>", run.index, key(run))
    };
    match runs {
        [_] => String::new(),
        _ => format!("<div class='legend'>{}</div>\n", runs.iter().map(entry).collect::<String>()),
    }
}

pub(super) fn legend_style(run: &Run) -> String {
    format!("section:has(.box{0}:not(:checked)) .plot .run{0} {{ display: none; }}\n", run.index)
}

/// The quantity on the horizontal axis.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum XAxis {
    Samples,
    Epochs,
}

/// Draws one quantity, with a curve for each run that has it, or nothing if none has. `title` is plain text.
pub(super) fn lines(
    title: &str,
    unit: &str,
    x_axis: XAxis,
    runs: &[Run],
    curve: impl Fn(&Run) -> Option<&Curve>,
) -> String {
    let curves = runs.iter().filter_map(|run| Some((run, curve(run)?)));
    let curves: Vec<_> = curves.filter(|(_, curve)| !curve.buckets.is_empty()).collect();
    if curves.is_empty() {
        return String::new();
    }
    let buckets = || curves.iter().flat_map(|(_, curve)| &curve.buckets).filter(|bucket| bucket.has_value());
    let low = buckets().map(|bucket| bucket.lowest.1).reduce(f64::min).unwrap_or(0.0);
    let high = buckets().map(|bucket| bucket.highest.1).reduce(f64::max).unwrap_or(1.0);
    let (x_title, x, y) = match x_axis {
        XAxis::Samples => {
            let most = curves.iter().map(|(run, _)| run.samples).fold(1, u64::max);
            ("samples seen", Axis::counting(0.0, most as f64), Axis::fitting(low, high))
        }
        XAxis::Epochs => {
            let last =
                curves.iter().filter_map(|(run, _)| run.epoch_counts.keys().next_back().copied()).max();
            let y = if high > 100.0 * low { Axis::fitting(low, high) } else { Axis::from_zero(high) };
            ("epoch", Axis::counting(-0.5, last.unwrap_or(0) as f64 + 0.5), y)
        }
    };
    let plot = Plot { x, y, x_title };
    // The first run is drawn last, on top.
    let drawn = curves.iter().rev().map(|(run, curve)| {
        let phases = if x_axis == XAxis::Samples { plot.phases(run) } else { String::new() };
        format!("<g class='{}'>{phases}{}{}</g>\n", classes(run), plot.curve(curve), plot.marks(run, curve))
    });
    plot.figure(title, unit, &drawn.collect::<String>())
}

pub(super) struct Plot {
    pub(super) x: Axis,
    pub(super) y: Axis,
    pub(super) x_title: &'static str,
}

impl Plot {
    /// Returns a point's position, in percent from the top left corner.
    pub(super) fn place(&self, (x, y): (f64, f64)) -> (f64, f64) {
        (self.x.percent(x), 100.0 - self.y.percent(y))
    }

    /// Puts a caption, a grid and labels around `drawn`. `title` is plain text.
    pub(super) fn figure(&self, title: &str, unit: &str, drawn: &str) -> String {
        let title = text(title);
        let x_title = self.x_title;
        let remarks = [unit, if self.y.is_logarithmic { "log scale" } else { "" }];
        let remarks: Vec<_> = remarks.into_iter().filter(|remark| !remark.is_empty()).collect();
        let mut markup = format!(
            "<figure><figcaption><bdi>{title}</bdi> <small>{}</small></figcaption>\n\
             <div class='plot'><svg role='img' aria-label='{title} by {x_title}'>",
            remarks.join(", ")
        );
        for (value, label) in &self.y.ticks {
            let y = 100.0 - self.y.percent(*value);
            markup += &format!(
                "<line class='grid' x2='100%' y1='{y:.2}%' y2='{y:.2}%'/>\
                 <text class='y' x='-7' y='{y:.2}%' dy='4'>{label}</text>"
            );
        }
        markup += "<svg y='100%'><line class='axis' x2='100%'/>";
        for (value, label) in &self.x.ticks {
            let x = self.x.percent(*value);
            markup += &format!(
                "<line class='axis' x1='{x:.2}%' x2='{x:.2}%' y2='4'/><text x='{x:.2}%' y='17'>{label}</text>"
            );
        }
        markup + &format!("<text x='50%' y='34'>{x_title}</text></svg>\n{drawn}</svg></div></figure>\n")
    }

    fn phases(&self, run: &Run) -> String {
        let line = |(phase, samples): (&u64, &u64)| {
            let x = self.x.percent(*samples as f64);
            let name = text(&run.name);
            format!(
                "<line class='phase' x1='{x:.2}%' x2='{x:.2}%' y2='100%'>\
                 <title>{name}: phase {phase} starts after {}</title></line>",
                counted(*samples, "sample")
            )
        };
        run.phase_starts.iter().skip(1).map(line).collect()
    }

    /// Draws the means as a line, and the extremes as a band. Both break where nothing is finite.
    fn curve(&self, curve: &Curve) -> String {
        let mut line = String::new();
        let mut band = String::new();
        for segment in curve.buckets.split(|bucket| !bucket.has_value()).filter(|segment| !segment.is_empty())
        {
            line += &self.path(segment.iter().map(|bucket| (bucket.x, bucket.mean)));
            if curve.is_merged() {
                let back = segment.iter().rev().map(|bucket| bucket.lowest);
                band += &(self.path(segment.iter().map(|bucket| bucket.highest).chain(back)) + "Z");
            }
        }
        format!(
            "<svg viewBox='0 0 100 100' preserveAspectRatio='none'>\
             <path class='band' d='{band}'/><path class='line' d='{line}'/></svg>"
        )
    }

    fn path(&self, points: impl Iterator<Item = (f64, f64)>) -> String {
        let places: Vec<_> =
            points.map(|point| self.place(point)).map(|(x, y)| format!("{x:.2} {y:.1}")).collect();
        format!("M{}", places.join(" "))
    }

    /// Draws dots for a short curve and for points that no line reaches, and crosses for what is not finite.
    fn marks(&self, run: &Run, curve: &Curve) -> String {
        let name = text(&run.name);
        let x_title = self.x_title;
        let title =
            |x: f64, y| format!("<title>{name}: {} ({x_title}: {})</title>", number(y), count(x as u64));
        let dot = |bucket: &Bucket| {
            let (x, y) = self.place((bucket.x, bucket.mean));
            format!("<circle cx='{x:.2}%' cy='{y:.2}%' r='3'>{}</circle>", title(bucket.x, bucket.mean))
        };
        let cross = |x| {
            format!("<text class='cross' x='{:.2}%' y='-2'>×{}</text>", self.x.percent(x), title(x, f64::NAN))
        };
        let segments = curve.buckets.split(|bucket| !bucket.has_value());
        let dotted = segments.filter(|segment| segment.len() == 1 || curve.buckets.len() <= MOST_DOTS);
        let crosses = curve.buckets.iter().filter_map(|bucket| bucket.not_finite).map(cross);
        dotted.flatten().map(dot).chain(crosses).collect()
    }
}
