//! The parts of a secret value that a program may print alone.

use lazy_regex::regex;
use percent_encoding::percent_decode_str;

/// Masking a shorter value would garble the output, and give the value away.
pub const MIN_LENGTH: usize = 4;
/// A name this long can be a token, as a URL's user who has no password, or in a URL's path.
const MIN_TOKEN: usize = 16;

/// Each of its lines, and any password or token in it.
pub fn parts(value: &str) -> Vec<String> {
    let mut parts: Vec<String> = value.split(['\n', '\r']).map(|line| line.trim().into()).collect();
    for password in passwords(value).chain(tokens_in_paths(value)) {
        parts.extend([password.into(), percent_decode_str(password).decode_utf8_lossy().into()]);
    }
    parts.retain(|text| text.chars().count() >= MIN_LENGTH);
    parts.sort();
    parts.dedup();
    parts
}

/// No URL parser is used: a connection string may have several hosts or none, and its password need not be escaped.
fn passwords(value: &str) -> impl Iterator<Item = &str> {
    let forms = [
        // After `user:`, up to the first `@` and up to the last. Go's MySQL driver has this without a scheme.
        regex!(r"(?:://|^)[^\s:/]*:(?:/?[^\s/@][^\s@]*)@"),
        regex!(r"(?:://|^)[^\s:/]*:(?:/?[^\s/]\S*)@"),
    ];
    let of_logins = forms.into_iter().flat_map(move |form| form.find_iter(value));
    let of_logins =
        of_logins.filter_map(|login| login.as_str().trim_start_matches("://").split_once(':')?.1.strip_suffix('@'));
    let tokens = regex!(r"://([^\s:/@]+):?@").captures_iter(value).filter_map(|found| Some(found.get(1)?.as_str()));
    // As in a URL's query, libpq's and ODBC's lists of settings, and JSON.
    let setting = regex!(
        r#"(?i)(?:pass(?:word|wd)?|pwd|secret|token|key|sig)"?\s*(?:=|":)\s*(?:"([^"]+)"|'([^']+)'|\{([^}]+)\}|([^\s&;,]+))"#
    );
    let of_settings =
        setting.captures_iter(value).filter_map(|found| Some(found.iter().skip(1).flatten().next()?.as_str()));
    of_logins.chain(tokens.filter(|token| token.len() >= MIN_TOKEN)).chain(of_settings)
}

/// A webhook's URL has its secret in its path, which errors and access logs print without the host.
fn tokens_in_paths(value: &str) -> impl Iterator<Item = &str> {
    let paths =
        regex!(r"(?i)\b(?:http|ws)s?://[^\s/?]*([/?]\S+)").captures_iter(value).filter_map(|found| found.get(1));
    let names = paths.flat_map(|path| regex!(r"[\w-]+").find_iter(path.as_str())).map(|name| name.as_str());
    names
        .filter(|name| name.len() >= MIN_TOKEN && name.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_found_in_each_kind_of_connection_string() {
        for (value, password) in [
            ("mongodb://app:hunter2@db1:27017,db2:27017/shop", "hunter2"),
            ("postgresql://app:hunter2@/shop?host=/run/postgresql", "hunter2"),
            ("redis://:hunter2@cache", "hunter2"),
            ("postgres://app:hu/n@t#er2@db/shop", "hu/n@t#er2"),
            ("jdbc:mysql://db/shop?user=app&password=hunter2&ssl=true", "hunter2"),
            ("amqp://a:first1@one,amqp://b:hunter2@two", "hunter2"),
            ("app:hunter2@tcp(db:3306)/shop", "hunter2"),
            ("host=db password='hunter 2' user=app", "hunter 2"),
            ("Server=db;Uid=app;Pwd=hunter2;", "hunter2"),
            ("https://0123456789abcdef@errors.example.com/7", "0123456789abcdef"),
            (r#"{"user": "app", "client_secret": "hunter2"}"#, "hunter2"),
            ("https://hooks.example.com/services/T01/B02/XoXsecretXoXsecretXoX", "XoXsecretXoXsecretXoX"),
            ("https://chat.example.com/bot123456:AAF0_secret-0123456/send", "AAF0_secret-0123456"),
            ("https://ping.example.com/5bf66975-d4c7-4bf5-bcc8-b8d8a82ea278", "5bf66975-d4c7-4bf5-bcc8-b8d8a82ea278"),
            ("wss://rpc.example.com?auth=0123456789abcdef", "0123456789abcdef"),
        ] {
            assert!(parts(value).contains(&password.into()), "{value}: {:?}", parts(value));
        }
        for plain in [
            "https://git@example.com:8443/a",
            "https://shop-production-assets-2.example.com/shop-production-assets",
            "postgres://db/shop_production_2027",
        ] {
            assert_eq!(parts(plain), [plain]);
        }
    }
}
