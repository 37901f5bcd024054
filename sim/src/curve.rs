//! Draws hit ratio over capacity as an SVG.

use crate::replay::Point;

const PLOT_X: (f64, f64) = (90.0, 660.0);
const PLOT_Y: (f64, f64) = (340.0, 60.0);

/// `points` are in rising order of capacity, which is drawn on a log scale.
pub fn draw(title: &str, points: &[Point]) -> String {
    let log =
        |point: Option<&Point>| point.map_or(0.0, |point| (point.capacity_blocks as f64).ln());
    let (least, most) = (log(points.first()), log(points.last()));
    let top = points.iter().map(|point| (point.hit_ratio * 10.0).ceil() / 10.0).fold(0.1, f64::max);
    let along = |(start, end): (f64, f64), share: f64| (start + (end - start) * share).round();
    let x = |point| match most > least {
        true => along(PLOT_X, (log(Some(point)) - least) / (most - least)),
        false => along(PLOT_X, 0.5),
    };
    let y = |ratio: f64| along(PLOT_Y, ratio / top);

    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 400" font-family="sans-serif" font-size="13" text-anchor="middle">
<rect width="720" height="400" fill="white"/>
<text x="360" y="28" font-size="17">Hit ratio of {}</text>
<text x="375" y="388">capacity (log scale)</text>
"##,
        escape(title)
    );
    for step in 0..=5 {
        let (ratio, level) = (top * f64::from(step) / 5.0, y(top * f64::from(step) / 5.0));
        svg += &format!("<path d=\"M60 {level}H690\" stroke=\"#ddd\"/>");
        svg += &format!("<text x=\"35\" y=\"{}\">{ratio:.2}</text>\n", level + 4.0);
    }
    let line: String = points.iter().map(|p| format!("{},{} ", x(p), y(p.hit_ratio))).collect();
    svg += &format!(
        "<polyline points=\"{line}\" fill=\"none\" stroke=\"#16a\" stroke-width=\"2\"/>\n"
    );
    let mut labelled = f64::MIN;
    for point @ Point { label, hit_ratio, .. } in points {
        let (x, y) = (x(point), y(*hit_ratio));
        svg += &format!("<circle cx=\"{x}\" cy=\"{y}\" r=\"4\" fill=\"#16a\"/>");
        if x - labelled >= 55.0 {
            labelled = x;
            svg += &format!("<text x=\"{x}\" y=\"{}\">{hit_ratio:.3}</text>", y - 10.0);
            svg += &format!("<text x=\"{x}\" y=\"362\">{label}</text>\n");
        }
    }
    svg + "</svg>\n"
}

/// XML has no way to write most control characters.
fn escape(text: &str) -> String {
    let is_unwritable = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    let text = text.replace(is_unwritable, "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
