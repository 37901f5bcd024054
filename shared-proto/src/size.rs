//! Sizes as people type and read them.

/// Text that is not a size.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a size; write it like 4096, 64KiB, 512m or 2.5GiB")]
pub struct SizeError(String);

/// Reads `4096`, `64KiB`, `512m`, `2.5 GB` and the like, in any letter case.
///
/// `k`, `Ki` and `KiB` count in 1,024s, and `kB` in 1,000s. Parts of a byte are dropped.
pub fn parse(text: &str) -> Result<u64, SizeError> {
    bytes(text.trim()).ok_or_else(|| SizeError(text.into()))
}

fn bytes(text: &str) -> Option<u64> {
    let number_end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(number_end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let factor = factor(&unit.trim_start().to_ascii_lowercase())?;
    if factor == 1 && !digits.is_multiple_of(scale) {
        // A unit was forgotten.
        return None;
    }
    (digits.checked_mul(factor)? / scale).try_into().ok()
}

fn factor(unit: &str) -> Option<u128> {
    if matches!(unit, "" | "b") {
        return Some(1);
    }
    let (prefix, suffix) = unit.split_at_checked(1)?;
    let power = u32::try_from("kmgtp".find(prefix)?).ok()? + 1;
    match suffix {
        "" | "i" | "ib" => Some(1024u128.pow(power)),
        "b" => Some(1000u128.pow(power)),
        _ => None,
    }
}

/// Writes a size in binary units, with up to two decimals.
pub fn format(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.checked_ilog2().unwrap_or(0) / 10;
    let number = format!("{:.2}", bytes as f64 / (1u64 << (power * 10)) as f64);
    format!("{} {}", number.trim_end_matches('0').trim_end_matches('.'), UNITS[power as usize])
}
