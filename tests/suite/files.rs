//! `read_file`, `write_file`, `edit_file` and `list_directory`.

use std::os::unix::fs::PermissionsExt;

use base64::Engine;
use image::{ImageFormat, Rgb, RgbImage};

use crate::support::*;

fn edit(path: &str, old: &str, new: &str) -> Value {
    json!({ "path": path, "edits": [{ "old": old, "new": new }] })
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn png(picture: &RgbImage) -> Vec<u8> {
    let mut bytes = Vec::new();
    picture.write_to(&mut std::io::Cursor::new(&mut bytes), ImageFormat::Png).unwrap();
    bytes
}

#[test]
pub fn what_is_written_reads_back_exactly() {
    let server = Server::start();
    for text in ["a\r\nb\n\ttab \n", "no newline", "日本語 🦀\n", "\x1b[31m$(x)`y`\n"] {
        server.texts("write_file", json!({ "path": "new/parents/a b.txt", "content": text }));
        assert_eq!(read(server.file("new/parents/a b.txt")), text);
        assert_eq!(server.texts("read_file", json!({ "path": "new/parents/a b.txt" })), [text]);
    }
    server.sh("echo at home >~/note");
    assert_eq!(server.texts("read_file", json!({ "path": "~/note" })), ["at home\n"]);
    server.texts("write_file", json!({ "path": "bin", "content": "AAH/\nAA", "encoding": "base64" }));
    server.texts("write_file", json!({ "path": "bin", "content": "x", "append": true }));
    assert_eq!(std::fs::read(server.file("bin")).unwrap(), b"\0\x01\xff\0x");
    has(&server.texts("read_file", json!({ "path": "bin" }))[0], "binary file of 5 bytes");
    server.refuses(
        "write_file",
        json!({ "path": "bin", "content": "not base64!", "encoding": "base64" }),
        Kind::Invalid,
        "base64",
    );
    server.texts("write_file", json!({ "path": "empty", "content": "" }));
    assert_eq!(server.texts("read_file", json!({ "path": "empty" })), ["", "[The file is empty.]"]);
    let processors = "/sys/devices/system/cpu/possible";
    assert_eq!(server.texts("read_file", json!({ "path": processors })), [read(processors)]);
    has(&server.texts("read_file", json!({ "path": "/proc/self/status", "offset": -1 }))[0], ":");
}

#[test]
fn a_write_keeps_the_mode_and_the_link_and_respects_read_only() {
    let server = Server::start();
    server.sh("echo old >script; chmod 750 script; ln -s script link; echo keep >locked; chmod 444 locked");
    server.texts("write_file", json!({ "path": "link", "content": "new" }));
    server.texts("edit_file", edit("link", "new", "newer"));
    assert!(server.file("link").is_symlink());
    assert_eq!(
        (read(server.file("script")).as_str(), server.file("script").metadata().unwrap().permissions().mode() & 0o777),
        ("newer", 0o750)
    );
    server.refuses("write_file", json!({ "path": "locked", "content": "x" }), Kind::Invalid, "Permission denied");
    assert_eq!(server.sh("cat locked; ls -A"), "keep\nlink\nlocked\nscript\n");
}

#[test]
pub fn a_reader_never_sees_half_a_write() {
    let server = Server::start();
    let path = server.put("big", "a".repeat(1 << 20));
    parallel(2, |role| match role {
        0 => ["b", "c", "d", "e"].into_iter().for_each(|letter| {
            drop(server.texts("write_file", json!({ "path": "big", "content": letter.repeat(1 << 20) })))
        }),
        _ => eventually("the last write", || {
            let seen = std::fs::read(&path).unwrap();
            assert!(seen.len() == 1 << 20 && seen[0] == seen[seen.len() - 1]);
            seen[0] == b'e'
        }),
    });
}

#[test]
pub fn an_edit_changes_no_other_byte() {
    let server = Server::start();
    for (before, old, new, after) in [
        (b"a\r\nb\r\n".to_vec(), "b", "B\nC", b"a\r\nB\r\nC\r\n".to_vec()),
        (b"a\r\nb\r\n".into(), "a\nb", "b\na", b"b\r\na\r\n".into()),
        (b"a\nb\r\nc\rd".into(), "b", "$1 \\1", b"a\n$1 \\1\r\nc\rd".into()),
        (b"caf\xe9\nx=1\n".into(), "x=1", "x=2", b"caf\xe9\nx=2\n".into()),
        (b"caf\xe9\nx=1\n".into(), "café", "thé", b"th\xe9\nx=1\n".into()),
        (b"\xef\xbb\xbfx=1".into(), "x", "é", b"\xef\xbb\xbf\xc3\xa9=1".into()),
        (utf16("\u{feff}é\r\nx=1\r\n"), "x=1", "x=🦀\ny", utf16("\u{feff}é\r\nx=🦀\r\ny\r\n")),
        (utf16("no mark\n"), "mark", "BOM", utf16("no BOM\n")),
    ] {
        let path = server.put("file", &before);
        server.texts("edit_file", edit("file", old, new));
        assert_eq!(std::fs::read(path).unwrap(), after, "{old:?}");
    }
}

#[test]
pub fn other_encodings_read_as_clean_text_and_refuse_what_they_cannot_hold() {
    let server = Server::start();
    server.put("wide", utf16("\u{feff}één\r\ntwo\r\n"));
    assert_eq!(
        server.texts("read_file", json!({ "path": "wide" })),
        ["één\r\ntwo\r\n", "[Decoded from UTF-16LE, which edits keep.]"]
    );
    server.texts("write_file", json!({ "path": "wide", "content": "drie", "append": true }));
    assert_eq!(server.texts("read_file", json!({ "path": "wide", "offset": -2 }))[0], "two\r\ndrie");
    let japanese = "これは日本語の文章です。\n";
    server.put("sjis", encoding_rs::SHIFT_JIS.encode(japanese).0);
    assert_eq!(server.texts("read_file", json!({ "path": "sjis" }))[0], japanese);
    let path = server.put("latin", b"caf\xe9\nx=1\n");
    server.refuses("edit_file", edit("latin", "x=1", "x=語"), Kind::Invalid, "'語'");
    server.refuses("write_file", json!({ "path": "latin", "content": "語", "append": true }), Kind::Invalid, "'語'");
    assert_eq!(std::fs::read(path).unwrap(), b"caf\xe9\nx=1\n");
}

#[test]
pub fn edits_apply_all_or_none_and_say_why_not() {
    let server = Server::start();
    let original = "one\n\tif x:\ntwo\none\n";
    let path = server.put("a", "");
    server.put("a", original);
    server.refuses("edit_file", edit("a", "one", "1"), Kind::Invalid, "lines 1, 4");
    server.refuses(
        "edit_file",
        edit("a", "    if x:", "y"),
        Kind::Invalid,
        "only in tabs and spaces, at line 2:\n\tif x:",
    );
    server.refuses("edit_file", edit("a", "\tif y:\ntwo", "y"), Kind::Invalid, "The nearest text is, at line 2");
    server.put("zeros", "0,".repeat(2_000_000));
    server.refuses("edit_file", edit("zeros", &"0,".repeat(50_000), "y"), Kind::Invalid, "matches many places");
    server.refuses("edit_file", edit("a", "", "y"), Kind::Invalid, "write_file");
    server.refuses(
        "edit_file",
        json!({ "path": "a", "edits": [{ "old": "two", "new": "2" }, { "old": "zzz", "new": "3" }] }),
        Kind::Invalid,
        "Edit 2 of 2",
    );
    assert_eq!(read(&path), original);
    let reply = server.texts(
        "edit_file",
        json!({ "path": "a", "edits": [{ "old": "one", "new": "1", "all": true }, { "old": "two\n1", "new": "2" }] }),
    );
    assert_eq!(read(&path), "1\n\tif x:\n2\n");
    has(&reply[0], "@@ -1,4 +1,3 @@\n-one\n+1\n \tif x:\n-two\n-one\n+2\n");
}

#[test]
pub fn parallel_edits_of_one_file_all_apply() {
    let server = Server::start();
    let path = server.put("a", (0..20).map(|line| format!("<{line}>\n")).collect::<String>());
    parallel(20, |line| server.texts("edit_file", edit("a", &format!("<{line}>"), "done")));
    assert_eq!(read(path), "done\n".repeat(20));
}

#[test]
pub fn a_huge_log_gives_exactly_the_lines_asked_for() {
    let server = Server::start();
    let line = |number: u32| format!("{number} {}\n", "x".repeat(92));
    server.sh(&format!("seq 2100000 | sed 's/$/ {}/' >log", "x".repeat(92)));
    assert_eq!(
        server.texts("read_file", json!({ "path": "log", "offset": -3 })),
        [[2_099_998, 2_099_999, 2_100_000].map(line).concat()]
    );
    assert_eq!(
        server.texts("read_file", json!({ "path": "log", "offset": 1_500_000, "limit": 1 }))[0],
        line(1_500_000)
    );
    let page = server.texts("read_file", json!({ "path": "log" }));
    let shown = page[0].lines().count() as u32;
    assert!(page[0] == (1..=shown).map(line).collect::<String>() && page[0].len() < 30_000);
    has(&page[1], &format!("offset={}", shown + 1));
    has(&server.texts("read_file", json!({ "path": "log", "offset": 3_000_000 }))[1], "the file has 2100000 lines");
    // A terabyte cannot be read in the time of a call.
    server.sh("head -n 20000 log >sparse; truncate -s 1T sparse; printf '\\nthe end\\n' >>sparse");
    assert_eq!(server.texts("read_file", json!({ "path": "sparse", "offset": -1 })), ["the end\n"]);
}

#[test]
pub fn following_the_notices_reads_a_whole_file_with_very_long_lines() {
    let server = Setup::new("limits.calls_per_minute = 0").start();
    let whole = format!("first\n{}\n{}last", "é語".repeat(1 << 20), "short\n".repeat(9000));
    server.put("a", &whole);
    let hint = regex::Regex::new(r"Read on with (\w+)=(\d+)").unwrap();
    let mut seen = String::new();
    let mut arguments = json!({ "path": "a" });
    loop {
        let page = server.texts("read_file", arguments);
        seen += &page[0];
        let Some(next) = page.get(1).map(|notice| hint.captures(notice).unwrap()) else { break };
        arguments = json!({ "path": "a", &next[1]: &next[2] });
    }
    assert!(seen == whole);
}

#[test]
pub fn images_come_back_as_images_scaled_down_when_large() {
    let server = Server::start();
    let shown = |path: &str| {
        let content = server.call("read_file", json!({ "path": path }))["content"].clone();
        let bytes = base64::engine::general_purpose::STANDARD.decode(content[0]["data"].str()).unwrap();
        assert!(
            bytes.len() <= 700_000 && content[0]["mimeType"] == image::guess_format(&bytes).unwrap().to_mime_type()
        );
        (bytes, content[1]["text"].str().to_owned())
    };
    let small = png(&RgbImage::from_pixel(3, 2, Rgb([255, 0, 0])));
    server.put("really-a-png.jpg", &small);
    assert_eq!(shown("really-a-png.jpg").0, small);

    server.put("wide.png", png(&RgbImage::from_pixel(9000, 300, Rgb([0, 0, 255]))));
    let (bytes, notice) = shown("wide.png");
    let picture = image::load_from_memory(&bytes).unwrap().to_rgb8();
    assert_eq!((picture.dimensions(), picture.get_pixel(9, 9)), ((1568, 52), &Rgb([0, 0, 255])));
    has(&notice, "9000x300");

    let mut rng = fastrand::Rng::with_seed(1);
    let noise =
        server.put("noise.png", png(&RgbImage::from_fn(1450, 1450, |_, _| Rgb([rng.u8(..), rng.u8(..), rng.u8(..)]))));
    assert!(noise.metadata().unwrap().len() > 6_000_000);
    has(&shown("noise.png").1, "scaled down");
    server.put("damaged.png", &small[..40]);
    server.refuses("read_file", json!({ "path": "damaged.png" }), Kind::Invalid, "image/png of 40 bytes");
}

#[test]
pub fn a_bad_path_gets_a_quick_error_that_names_the_cause() {
    let server = Server::start();
    server.sh("mkdir dir; mkfifo pipe; ln -s loop loop; echo x >file");
    for (path, reason) in
        [("dir", "is a directory"), ("pipe", "is a pipe"), ("/dev/zero", "is a device"), ("loop", "symbolic links")]
    {
        server.refuses("read_file", json!({ "path": path }), Kind::Invalid, reason);
        server.refuses("edit_file", edit(path, "a", "b"), Kind::Invalid, reason);
        for append in [false, true] {
            server.refuses(
                "write_file",
                json!({ "path": path, "content": "x", "append": append }),
                Kind::Invalid,
                reason,
            );
        }
    }
    for tool in ["read_file", "list_directory"] {
        server.refuses(tool, json!({ "path": "missing" }), Kind::NotFound, "/missing");
    }
    server.refuses(
        "write_file",
        json!({ "path": "file/below", "content": "x" }),
        Kind::Invalid,
        "is a file, not a directory",
    );
    server.refuses("list_directory", json!({ "path": "file" }), Kind::Invalid, "read_file");
    assert_eq!(server.sh("ls -A"), "dir\nfile\nloop\npipe\n");
}

#[test]
fn a_full_disk_leaves_the_file_as_it_was() {
    let server = Setup::new("").with_small_disk("workspace", 1 << 20).start();
    server.sh("echo precious >file");
    let big = "x".repeat(2 << 20);
    server.refuses("write_file", json!({ "path": "file", "content": big }), Kind::Limit, "os error 28");
    server.refuses("write_file", json!({ "path": "file", "content": big, "append": true }), Kind::Limit, "os error 28");
    server.refuses("write_file", json!({ "path": "new/file", "content": big }), Kind::Limit, "os error 28");
    server.refuses("edit_file", edit("file", "precious", &big), Kind::Limit, "os error 28");
    assert_eq!(server.sh("cat file; ls -A"), "precious\nfile\n");
}

#[test]
pub fn a_listing_shows_type_and_size_and_honours_gitignore_when_it_recurses() {
    let server = Server::start();
    server.sh("mkdir -p src/deep node_modules/x .git; echo node_modules >.gitignore; printf abc >src/deep/a.rs; \
               ln -s src link; touch .git/HEAD $'odd\\nname'");
    let list = |arguments| server.texts("list_directory", arguments);
    assert_eq!(
        list(json!({})),
        ["dir\t-\t.git/\nfile\t13\t.gitignore\nlink\t-\tlink -> \
          src\ndir\t-\tnode_modules/\nfile\t0\todd\\nname\ndir\t-\tsrc/\n"]
    );
    assert_eq!(
        list(json!({ "depth": 9 })),
        ["file\t13\t.gitignore\nlink\t-\tlink -> \
          src\nfile\t0\todd\\nname\ndir\t-\tsrc/\ndir\t-\tsrc/deep/\nfile\t3\tsrc/deep/a.rs\n"]
    );
    assert_eq!(list(json!({ "glob": "*.rs" })), ["file\t3\tsrc/deep/a.rs\n"]);
    assert_eq!(list(json!({ "path": "link" })), ["dir\t-\tdeep/\n"]);
    server.refuses("list_directory", json!({ "glob": "[" }), Kind::Invalid, "'**/['");
    server.sh("mkdir many; cd many; seq 5000 | xargs touch");
    has(&list(json!({ "path": "many" }))[1], "Cut short after");
}

#[test]
pub fn source_code_with_a_nul_in_a_string_is_read_and_edited() {
    let server = Server::start();
    server.put("a.js", "const separator = \"\0\"; // é\n");
    assert_eq!(server.texts("read_file", json!({ "path": "a.js" }))[0], "const separator = \"\0\"; // é\n");
    server
        .texts("edit_file", json!({ "path": "a.js", "edits": [{ "old": "separator = \"\0", "new": "end = \"\0\0" }] }));
    assert_eq!(read(server.file("a.js")), "const end = \"\0\0\"; // é\n");
    server.sh("seq 9000 >long; tar -cf a.tar long");
    has(&server.texts("read_file", json!({ "path": "a.tar" }))[0], "is a binary file");
}

#[test]
pub fn a_name_that_is_nearly_right_is_shown() {
    let server = Server::start();
    for name in ["Shot 9.41\u{202f}AM.png", "cafe\u{301}/menu", "Readme.md"] {
        server.put(name, "x");
    }
    for (typed, shown) in [
        ("Shot 9.41 AM.png", "\"Shot 9.41\\u202fAM.png\""),
        ("café/menu", "\"cafe\\u0301\""),
        ("README.md", "/Readme.md\"?"),
    ] {
        server.refuses("read_file", json!({ "path": typed }), Kind::NotFound, shown);
        server.refuses("share", json!({ "path": typed }), Kind::NotFound, shown);
    }
    server.refuses("read_file", json!({ "path": "other" }), Kind::NotFound, "list_directory");
}

#[test]
pub fn a_very_long_line_can_be_passed_over() {
    let server = Server::start();
    server.put("book.ipynb", format!("{{\n\"png\": \"{}\",\n\"last\": 1\n}}\n", "A".repeat(150_000)));
    let page = |arguments: Value| {
        let mut all = json!({ "path": "book.ipynb" });
        all.as_object_mut().unwrap().extend(arguments.as_object().unwrap().clone());
        server.texts("read_file", all)
    };
    has(&page(json!({}))[1], "Read on with offset=2.");
    has(&page(json!({ "offset": 2 }))[1], "To pass over it, use offset=3.");
    has(&page(json!({ "offset": -3 }))[1], "To pass over it, use offset=-2.");
    has(&page(json!({ "byte_offset": 28_002 }))[1], "To pass over it, use byte_offset=150013.");
    for rest in [json!({ "offset": 3 }), json!({ "byte_offset": 150_013 })] {
        assert_eq!(page(rest), ["\"last\": 1\n}\n"]);
    }
}

#[test]
pub fn a_small_photograph_is_turned_upright() {
    let server = Server::start();
    let mut jpeg = Vec::new();
    let mut encoder = image::codecs::jpeg::JpegEncoder::new(&mut jpeg);
    // One entry: orientation 6, a quarter turn clockwise.
    let exif = b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    image::ImageEncoder::set_exif_metadata(&mut encoder, exif.into()).unwrap();
    let white_on_the_left = image::GrayImage::from_fn(64, 32, |x, _| [if x < 32 { 255 } else { 0 }].into());
    white_on_the_left.write_with_encoder(encoder).unwrap();
    server.put("photo.jpg", jpeg);
    let data = server.call("read_file", json!({ "path": "photo.jpg" }))["content"][0]["data"].take();
    let shown = base64::Engine::decode(&base64::prelude::BASE64_STANDARD, data.str()).unwrap();
    let shown = image::load_from_memory(&shown).unwrap().to_luma8();
    assert!(shown.dimensions() == (32, 64) && shown[(16, 8)].0[0] > 200 && shown[(16, 56)].0[0] < 50);
}
