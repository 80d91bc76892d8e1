//! Reads the time of a log's line. A time without a zone is taken as local time.

use std::sync::LazyLock;

use chrono::{DateTime, Datelike, Local, NaiveDateTime};
use regex::bytes::Regex;

use crate::base::time::{Time, now};

/// ISO 8601 and Go's form of it; web servers' common format; syslog's; that of C's ctime; and a Unix time in JSON.
const FORMS: &str = r#"(?x-u)
      \d{4}[-/]\d\d[-/]\d\d[T\ ]\d\d:\d\d:\d\d (?:[.,]\d+)? (?:\ ?(?:Z|UTC|GMT|[CEW]ES?T|[EMP][SD]T|CDT|[JK]ST|AE[SD]T|[+-]\d\d:?\d\d)\b)?
    | \[\d\d/[A-Z][a-z][a-z]/\d{4}[:\ ]\d\d:\d\d:\d\d (?:\ [+-]\d{4})?
    | ^[A-Z][a-z][a-z]\ [\ \d]\d\ \d\d:\d\d:\d\d
    | \[[A-Z][a-z][a-z]\ [A-Z][a-z][a-z]\ [\ \d]\d\ \d\d:\d\d:\d\d (?:\.\d+)? \ \d{4}
    | "(?:time|ts|timestamp)":\ ?\d{10}
"#;
/// The zones in `FORMS`. One that has several meanings, such as CST or IST, is taken for local time.
#[rustfmt::skip]
const ZONES: [(&str, &str); 19] = [
    ("UTC", "+00"), ("GMT", "+00"), ("WET", "+00"), ("WEST", "+01"), ("CET", "+01"), ("CEST", "+02"), ("EET", "+02"),
    ("EEST", "+03"), ("EST", "-05"), ("EDT", "-04"), ("CDT", "-05"), ("MST", "-07"), ("MDT", "-06"), ("PST", "-08"),
    ("PDT", "-07"), ("JST", "+09"), ("KST", "+09"), ("AEST", "+10"), ("AEDT", "+11"),
];
/// What comes before a time that is under a key of its own.
const KEY: &str = r#"(?i-u)(?:"(?:t|ts|date|datetime|asctime|@?time(?:stamp)?)": ?"|\b(?:t|ts|time)="?)$"#;
/// What comes before a time that a message or a traceback only mentions.
const MENTION: &str = r#"(?-u)^\s\s|^\t|[a-z] [a-z]|Error|Exception|['"(=]$"#;

static PATTERNS: LazyLock<Option<[Regex; 3]>> =
    LazyLock::new(|| Some([Regex::new(FORMS).ok()?, Regex::new(KEY).ok()?, Regex::new(MENTION).ok()?]));

/// Remembers the last time that it read, which the next line often has too.
#[derive(Default)]
pub struct TimeReader {
    text: Vec<u8>,
    time: Option<Time>,
}

impl TimeReader {
    pub fn read(&mut self, line: &[u8]) -> Option<Time> {
        let [forms, key, mention] = PATTERNS.as_ref()?;
        let found = forms.find_iter(line).find(|found| {
            let before = line.split_at(found.start()).0;
            before.is_empty()
                || matches!(found.as_bytes(), [b'[' | b'"', ..])
                || key.is_match(before)
                || !mention.is_match(before)
        })?;
        if found.as_bytes() != self.text {
            self.text = found.as_bytes().into();
            self.time = parse(&String::from_utf8_lossy(&self.text));
        }
        self.time
    }
}

fn parse(text: &str) -> Option<Time> {
    if text.starts_with('"') {
        return text.rsplit([':', ' ']).next()?.parse().ok();
    }
    if let Some(text) = text.strip_prefix('[') {
        if text.starts_with(char::is_alphabetic) {
            return with_zone(text.get(4..)?, "%b %e %H:%M:%S%.f %Y");
        }
        let (day, rest) = text.split_at_checked(11)?;
        return with_zone(&format!("{day} {}", rest.get(1..)?), "%d/%b/%Y %H:%M:%S");
    }
    if text.starts_with(char::is_alphabetic) {
        let in_year = |year| with_zone(&format!("{year} {text}"), "%Y %b %e %H:%M:%S");
        let year = Local::now().year();
        return in_year(year).filter(|&time| time < now() + 86_400).or_else(|| in_year(year - 1));
    }
    let with_offset = |(name, offset)| {
        let time = text.strip_suffix(name).filter(|time| !time.ends_with(char::is_alphabetic))?;
        Some(format!("{time}{offset}"))
    };
    let text = ZONES
        .into_iter()
        .find_map(with_offset)
        .unwrap_or(text.into())
        .replace('/', "-")
        .replace('T', " ")
        .replace(',', ".");
    with_zone(&text, "%Y-%m-%d %H:%M:%S%.f")
}

fn with_zone(text: &str, format: &str) -> Option<Time> {
    let zoned = DateTime::parse_from_str(text, &format!("{format} %#z")).ok().map(|time| time.timestamp());
    zoned.or_else(|| {
        Some(NaiveDateTime::parse_from_str(text, format).ok()?.and_local_timezone(Local).earliest()?.timestamp())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_formats_are_read() {
        for line in [
            "2026-03-04T05:06:07Z x",
            "web-1  | 2026-03-04T06:06:07.123456789+01:00 x",
            "[2026-03-04 00:06:07 -0500] [7] [INFO] x",
            "2026-03-04 05:06:07.123 UTC [7] LOG: x",
            "2026-03-04 07:06:07.123 CEST [7] LOG: x",
            "I, [2026-03-04T05:06:07,5Z #1] x",
            "::1 - - [04/Mar/2026:05:06:07 +0000] \"GET /\"",
            r#"{"level":30,"time":1772600767123}"#,
            r#"{"msg":"due at 2020-01-01 00:00:00","@timestamp":"2026-03-04T05:06:07Z"}"#,
            r#"level=info time="2026-03-04T05:06:07Z""#,
        ] {
            assert_eq!(TimeReader::default().read(line.as_bytes()), Some(1_772_600_767), "{line}");
        }
        for line in [
            "2026/03/04 05:06:07 x",
            "Mar  4 05:06:07 host x",
            "[Wed Mar 04 05:06:07.123456 2026] x",
            "[04/Mar/2026 05:06:07] x",
        ] {
            assert!(TimeReader::default().read(line.as_bytes()).is_some(), "{line}");
        }
    }

    #[test]
    fn a_time_in_a_traceback_is_not_the_lines() {
        for line in
            ["ValueError: 2020-01-01 00:00:00", "    at(2020-01-01T00:00:00Z)", "no row for 2020-01-01 00:00:00"]
        {
            assert_eq!(TimeReader::default().read(line.as_bytes()), None, "{line}");
        }
    }
}
