//! Lengths of time, as people type them.

use std::time::Duration;

/// In any letter case. The library would take `30M` for months, and most people for minutes.
pub fn parse(text: &str) -> Result<Duration, String> {
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("M could mean minutes or months; write m or months".into());
    }
    humantime::parse_duration(&text.trim().to_ascii_lowercase()).map_err(|error| error.to_string())
}
