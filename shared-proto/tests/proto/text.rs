//! Text that people type or save.

use std::path::Path;

use kvdock_proto::{Token, TokenError, defaults, size};

use crate::token;

#[test]
fn sizes_read_as_people_type_them() {
    for (text, bytes) in [
        ("0", 0),
        ("4096", 4096),
        ("12 B", 12),
        ("16KiB", 16 << 10),
        ("512m", 512 << 20),
        (" 2 gib ", 2 << 30),
        ("8Gi", 8 << 30),
        ("1.5G", 3 << 29),
        ("2.8GiB", 3_006_477_107),
        ("3MB", 3_000_000),
        ("100T", 100 << 40),
    ] {
        assert_eq!(size::parse(text), Ok(bytes), "{text}");
    }
    for text in ["", ".", "GiB", "-1", "1,5G", "1.2.3", "1e9", "5 bananas", "1é", "20000P"] {
        assert!(size::parse(text).unwrap_err().to_string().contains("is not a size"), "{text}");
    }
}

#[test]
fn sizes_print_in_binary_units() {
    let printed = [0, 100, 1024, 1536, 10 << 20, u64::MAX].map(size::format);
    assert_eq!(printed, ["0 B", "100 B", "1 KiB", "1.5 KiB", "10 MiB", "16 EiB"]);
}

#[test]
fn a_token_file_reads_the_same_however_it_was_saved() {
    let clean = token().to_file_contents();
    let line = clean.trim();
    for saved in [line.into(), format!("\u{feff}{line}\r\n\r\n"), format!("\n {line}\t")] {
        for saved in [saved.to_uppercase(), saved] {
            assert_eq!(Token::parse(saved.as_bytes()).unwrap().id(), token().id());
        }
    }
    assert_eq!(Token::parse(b" \n").unwrap_err(), TokenError::Empty);
    assert_eq!(Token::parse(&line.as_bytes()[..40]).unwrap_err(), TokenError::Malformed);
    assert_eq!(Token::new("../x", [0; 32]).unwrap_err(), TokenError::TenantName);
}

#[test]
fn debug_leaves_the_secret_out() {
    assert_eq!(format!("{:?}", token()), r#"Token { tenant: "acme", .. }"#);
}

#[test]
fn the_default_data_directory_follows_xdg() {
    let dir = |vars: &[(&str, &str)]| {
        defaults::data_dir(|name| vars.iter().find(|var| var.0 == name).map(|var| var.1.into()))
    };
    assert_eq!(dir(&[("XDG_STATE_HOME", "/s"), ("HOME", "/h")]), Path::new("/s/kvdock"));
    assert_eq!(dir(&[("XDG_STATE_HOME", ""), ("HOME", "/h")]), Path::new("/h/.local/state/kvdock"));
    assert_eq!(dir(&[]), Path::new("/var/lib/kvdock"));
}
