//! What a worker makes of programs' output, files, archives, web pages and registries.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a panic is a finding")]

use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use encoding_rs::UTF_8;

use crate::fuzz::{Target, archive, parts, texts};
use crate::protocol::worker::{Block, Edit, PAGE, ReadFile};
use crate::worker::archive::unpack::Staging;
use crate::worker::browser::devtools::without_lone_surrogates;
use crate::worker::browser::events::Events;
use crate::worker::browser::keys;
use crate::worker::files::charset::Charset;
use crate::worker::files::{self, replace};
use crate::worker::jobs::log::Log;
use crate::worker::jobs::output::{BUDGET, Output};
use crate::worker::jobs::terminal;
use crate::worker::network::{Query, Syn};
use crate::worker::packages::installer::pages::{self, NpmPath};

pub const TARGETS: &[Target] = &[TERMINAL, OUTPUT, READ, EDIT, BROWSER, REGISTRY, COPY, PACKETS];

const PACKETS: Target = Target {
    name: "packets",
    seeds: &[
        b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x02db\x07sandbox\0\0\x01\0\x01",
        b"\x45\0\0\x28\0\0\x40\0\x40\x06\0\0\x7f\0\0\x01\xc6\x12\0\x01\x9c\x40\x15\x38\0\0\0\x07\0\0\0\0\x50\x02\xff\xff\0\0\0\0",
    ],
    check: packets,
};

const TERMINAL: Target = Target {
    name: "terminal",
    seeds: &[
        b"\x1b[1;31mred\x1b[0m\r\n10%\r\x1b[K50%\x08\x1b[3G\x1b[2P\x1b[9C\x1b]0;title\x07\xe6\x97\xa5\0\x1b[1K\x1b[2D",
    ],
    check: terminal,
};

const OUTPUT: Target = Target {
    name: "output",
    seeds: &[b"\x10|a line\n|\x05|\xe6\x97\xa5\xf0\x9f\xa6\x80", b"\x7f|\x1b[31mred\r|\x01|\r\n"],
    check: output,
};

const READ: Target = Target {
    name: "read",
    seeds: &[b"1|3|2|one\ntwo\r\nthree", b"9000|-2|0|\xe6\x97\xa5\xe6\x9c\xac", b"7|2|1|\xff\xfea\0\n\0b\0"],
    check: read,
};

const EDIT: Target = Target {
    name: "edit",
    seeds: &[b"b\nc|B\n\nC||a\r\nb\r\nc\r\n", b"a|\xc3\xa9|all|\xff\xfea\0b\0a\0", b"one|1|all|one, two, one\n"],
    check: edit,
};

const BROWSER: Target = Target {
    name: "browser",
    seeds: &[
        br#"{"method":"Page.javascriptDialogOpening","params":{"type":"confirm","message":"a \ud83d half, \\ud83d \ud83d\ude00"}}"#,
        br#"{"method":"Network.requestWillBeSent","params":{"requestId":"1","request":{"method":"GET","url":"a URL"}}}
            {"method":"Network.loadingFailed","params":{"requestId":"1","errorText":"the reason"}}"#,
        b"Control+Shift+ArrowDown",
    ],
    check: browser,
};

const REGISTRY: Target = Target {
    name: "registry",
    seeds: &[
        b"/@scope%2fname/-/name-1.0.0.tgz",
        br#"<a href="../../files/a-1%2Bb.whl?x=1&amp;y#sha256=00">a</a> {"tarball": "https://a.example/a/-/a-1.tgz"}"#,
    ],
    check: registry,
};

const COPY: Target = Target {
    name: "copy",
    seeds: &[
        b"5 copy\n5 copy/dir\n0 copy/dir/file\n2 copy/new ../outside\n1 copy/hard copy/dir/file",
        b"5 copy\n0 copy/link",
    ],
    check: copy,
};

/// No control sequence gets through, and the text is never much longer than its bytes.
fn terminal(bytes: &[u8]) -> bool {
    for tty in [false, true] {
        let text = terminal::render(bytes, tty);
        assert!(!text.replace("\r\n", "").contains(|c: char| c < ' ' && c != '\n' && c != '\t'), "{text:?}");
        assert!(text.len() <= 4 * bytes.len());
        assert_eq!(text.matches('\n').count(), memchr::memchr_iter(b'\n', bytes).count());
    }
    assert!(bytes.len() - terminal::whole(bytes) <= 64);
    true
}

/// A file in memory, and its path.
fn file(content: &[u8]) -> (std::fs::File, PathBuf) {
    let mut file = std::fs::File::from(rustix::fs::memfd_create("fuzz", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all(content).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    (file, path.into())
}

fn repeated(piece: &[u8], length: usize) -> Vec<u8> {
    piece.repeat(length / piece.len().max(1))
}

/// Following the cursor reaches the end, and loses no plain text that was kept.
fn output(input: &[u8]) -> bool {
    let [first_size, first, second_size, second] = parts(input);
    let size = |bytes: &[u8]| usize::from(bytes.first().copied().unwrap_or(0) % 128) * 700;
    let printed = [repeated(first, size(first_size)), repeated(second, size(second_size))].concat();
    let files = [file(b""), file(b"")];
    let logs = files.each_ref().map(|(_, path)| Log::new(path.clone(), Default::default()));
    let mut output = Output { logs, tty: input.len().is_multiple_of(2), open: false };
    // The ring then wraps at 64 KiB.
    output.logs[0].stop_growing();
    output.logs[0].append(&printed);

    let ends = output.excerpt([0, 0], false).unwrap();
    assert_eq!(ends.omitted.is_some(), printed.len() as u64 > BUDGET);
    let mut from = [0, 0];
    assert!((0..9).any(|_| output.find(&mut from, |_| false).is_some()));
    let mut cursor = [0, 0];
    let mut seen = String::new();
    while cursor != output.end() {
        let page = output.excerpt(cursor, true).unwrap();
        assert!(page.cursor > cursor);
        cursor = page.cursor;
        seen += &page.text[0];
    }
    if let Ok(text) = str::from_utf8(&printed)
        && text.len() <= 64 << 10
        && !text.contains(|c: char| c < ' ' && c != '\n')
    {
        assert!(seen == text);
    }
    true
}

/// A page of a UTF-8 file is the start of the lines that were asked for.
fn read(input: &[u8]) -> bool {
    let [times, offset, limit, _] = texts(input);
    let [.., piece] = parts::<4>(input);
    let (Ok(times), Ok(offset), Ok(limit)) = (times.parse::<u16>(), offset.parse::<i64>(), limit.parse::<u64>()) else {
        return false;
    };
    let content = repeated(piece, (piece.len() * usize::from(times)).min(70_000));
    let (_file, path) = file(&content);
    let ask = |offset, byte_offset| {
        let request = ReadFile { path: path.display().to_string(), offset, limit: Some(limit.max(1)), byte_offset };
        files::read("/".as_ref(), &request)
    };
    // Only a panic would be a finding.
    let _ = ask(None, Some(offset as u64));
    let Ok(blocks) = ask(Some(offset), None) else { return false };

    let is_utf8 = Charset::detect(&content) == Some(Charset { encoding: UTF_8, bom: 0 });
    if let (Block::Text(page), Ok(text), true) = (&blocks[0], str::from_utf8(&content), is_utf8)
        && !page.contains("is a binary file of")
    {
        let lines: Vec<&str> = text.split_inclusive('\n').collect();
        let back = lines.len().saturating_sub(offset.unsigned_abs() as usize);
        let first = if offset < 0 { back } else { offset.max(1) as usize - 1 };
        let wanted: String = lines.into_iter().skip(first).take(limit.max(1) as usize).collect();
        assert!(wanted.starts_with(page) && page.len() <= PAGE && page.is_empty() == wanted.is_empty());
        assert!(wanted.len() > PAGE || *page == wanted);
    }
    true
}

/// Whatever the encoding and the line endings, an edit does to the text what it says.
fn edit(input: &[u8]) -> bool {
    let [old, new, all, _] = texts(input);
    let [.., content] = parts::<4>(input);
    let Some(charset) = Charset::detect(content) else { return false };
    let body = &content[charset.bom..];
    let edit = Edit { old, new, all: !all.is_empty() };
    let outcome = replace::apply(body, charset, &edit);

    let before = charset.decode(body);
    let has_lone_cr = before.replace("\r\n", "").contains('\r') || edit.old.contains('\r') || edit.new.contains('\r');
    let is_whole = charset.encode(&before).is_ok_and(|bytes| bytes == body);
    if is_whole && !has_lone_cr {
        let before = before.replace("\r\n", "\n");
        match &outcome {
            Ok((after, _)) => {
                assert_eq!(charset.decode(after).replace("\r\n", "\n"), before.replace(&edit.old, &edit.new));
            }
            Err(reason) => assert!(!reason.message.starts_with("`old` was not found") || !before.contains(&edit.old)),
        }
    }
    outcome.is_ok()
}

/// Valid JSON keeps its meaning, and whatever a page does, what is said of it stays on one line.
fn browser(input: &[u8]) -> bool {
    let mut events = Events::default();
    let mut has_message = false;
    for line in input.split(|&byte| byte == b'\n') {
        let repaired = serde_json::from_slice::<serde_json::Value>(&without_lone_surrogates(line)).ok();
        assert!(serde_json::from_slice(line).ok().is_none_or(|message| repaired == Some(message)));
        if let Some(message) = repaired {
            events.handle(&message);
            has_message = true;
        }
    }
    assert!(
        events.notes.first.iter().chain(&events.failed_requests.first).all(|text| !text.contains(char::is_control))
    );
    keys::events(&String::from_utf8_lossy(input)).is_ok() || has_message
}

/// A sandbox can put only names into a request to a registry, and each link that it is shown can be found again.
fn registry(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let base = url::Url::parse("https://a.example/simple/a/").unwrap();
    let path = NpmPath::parse(&text);
    if let Some(NpmPath { name, file }) = &path {
        let path = format!("/npm/{name}/-/{}", file.as_deref().unwrap_or_default());
        assert_eq!(base.join(&path).unwrap().as_str(), format!("https://a.example{path}"));
    }
    if serde_json::from_str::<serde_json::Value>(&text).is_ok() && !text.contains('\\') {
        serde_json::from_str::<serde_json::Value>(&pages::with_local_tarballs(&text, "http://local/$1/")).unwrap();
    }
    let local = pages::with_local_links(&text, &base);
    let first = text.find("href=").and_then(|at| local.get(at..)?.strip_prefix("href=\"")?.split_once('#'));
    if local != text
        && text.matches("href=").count() == 1
        && let Some((name, _)) = first
    {
        assert!(!name.contains('/') && pages::find_link(&text, &base, name).is_some(), "{local}");
    }
    path.is_some() || local != text
}

/// Whatever another workspace sends, a copy changes nothing beside its target, not even through a link that is there.
fn copy(input: &[u8]) -> bool {
    // Should a way out be found, it still ends in the temporary directory.
    let text = String::from_utf8_lossy(input);
    let Some(archive) = archive(input).filter(|_| !text.contains(" /") && text.matches("..").count() < 3) else {
        return false;
    };
    let top = tempfile::tempdir().unwrap();
    let parent = top.path().join("a/".repeat(30));
    let target = parent.join("target");
    let outside = parent.join("outside");
    [&target, &outside].into_iter().try_for_each(std::fs::create_dir_all).unwrap();
    std::os::unix::fs::symlink("../outside", target.join("link")).unwrap();

    let extracted = Staging::near(&target, 0).unwrap().extract(archive.as_slice());
    let is_copied = extracted.is_ok_and(|staging| staging.move_to(&target).is_ok());
    assert_eq!((parent.read_dir().unwrap().count(), outside.read_dir().unwrap().count()), (2, 0));
    is_copied
}

/// A reply has the query's id, and a packet that is made from a first one has its two ends.
fn packets(input: &[u8]) -> bool {
    let reply = Query::parse(input).and_then(|query| query.reply(Some([198, 18, 0, 1].into())));
    if let Some(reply) = &reply {
        assert_eq!(reply[..2], input[..2]);
        assert!(Query::parse(reply).is_none());
    }
    let Some(syn) = Syn::parse(input) else { return reply.is_some() };
    let repeated = Syn::parse(&syn.repeated().unwrap()).unwrap();
    assert_eq!((repeated.client, repeated.server), (syn.client, syn.server));
    assert!(Syn::parse(&syn.refusal().unwrap()).is_none());
    true
}
