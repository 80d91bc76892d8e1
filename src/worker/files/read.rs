//! `read_file`: one page of a file, found without holding the file in memory.

use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use encoding_rs::UTF_8;

use super::charset::{Charset, SAMPLE};
use super::media;
use super::paths::{explain, open, resolve};
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::worker::{Content, PAGE, ReadFile, with_notices};

const CHUNK: u64 = 256 << 10;
/// How far the end of a long line is looked for.
const MAX_PASSED_OVER: u64 = 8 << 20;
const MAX_SEARCH: Duration = Duration::from_secs(30);

pub fn read(root: &Path, request: &ReadFile) -> Result<Content> {
    let path = resolve(root, &request.path);
    let fail = |error| explain("read", &path, &error);
    let (file, metadata) = open(&path)?;
    let mut sample = Vec::with_capacity((metadata.len() as usize + 1).min(SAMPLE));
    (&file).take(SAMPLE as u64).read_to_end(&mut sample).map_err(fail)?;
    // Files under /proc and /sys do not know their size.
    let size = if sample.len() < SAMPLE { sample.len() as u64 } else { metadata.len() };
    if size < sample.len() as u64 {
        let reason = format!("{} is made as it is read, and is over 1 MiB.", path.display());
        return Err(Error::invalid(reason).hint(Hint::RunCommand));
    }
    if let Some(image) = media::image(&file, &sample, size) {
        return image;
    }
    let (Some(charset), None) = (Charset::detect(&sample), media::signature(&sample)) else {
        return Ok(media::describe(&path, &sample, size));
    };
    if size == sample.len() as u64 {
        let lines = Some(
            charset.line_ends(&sample).count() as u64
                + u64::from(charset.line_ends(&sample).next_back() != Some(sample.len())),
        );
        Text { source: Cursor::new(sample), charset, size, lines }.page(request).map_err(fail)
    } else {
        Text { source: file, charset, size, lines: None }.page(request).map_err(fail)
    }
}

struct PageStart {
    byte: u64,
    /// The line's number, if it is known. Lines count from 1, or from -1 at the end of the file.
    line: Option<i64>,
}

struct Text<R> {
    source: R,
    charset: Charset,
    size: u64,
    /// Known for small files only.
    lines: Option<u64>,
}

impl<R: Read + Seek> Text<R> {
    fn page(mut self, request: &ReadFile) -> io::Result<Content> {
        if self.size <= self.charset.bom as u64 {
            return Ok(with_notices(String::new(), &["The file is empty.".into()]));
        }
        let PageStart { byte: start, line } = self.start(request)?;
        if start >= self.size {
            let lines = line.map(|line| format!("{} lines, ", line - 1)).unwrap_or_default();
            let notice = format!("That is past the end: the file has {lines}{} bytes.", self.size);
            return Ok(with_notices(String::new(), &[notice]));
        }

        let mut bytes = self.bytes(start, PAGE as u64)?;
        let limit = request.limit.unwrap_or(u64::MAX);
        let at_end = start + bytes.len() as u64 >= self.size;
        let mut ends: Vec<usize> = self.charset.line_ends(&bytes).collect();
        if at_end && ends.last() != Some(&bytes.len()) {
            ends.push(bytes.len());
        }
        ends.truncate(limit.try_into().unwrap_or(usize::MAX));
        bytes.truncate(ends.last().copied().unwrap_or_else(|| self.charset.whole(&bytes)));

        let end = start + bytes.len() as u64;
        let mut notices = Vec::new();
        if ends.is_empty() {
            notices.push(self.how_to_leave_a_long_line(end, line)?);
        } else if end < self.size {
            notices.push(self.how_to_read_on(start..end, line, ends.len() as i64));
        }
        // The sample of a large file may have been all ASCII.
        let charset = match self.lines {
            None if self.charset == (Charset { encoding: UTF_8, bom: 0 }) && request.byte_offset.is_none() => {
                Charset::detect(&bytes).unwrap_or(self.charset)
            }
            _ => self.charset,
        };
        let (text, malformed) = charset.encoding.decode_without_bom_handling(&bytes);
        if charset.encoding != UTF_8 {
            notices.push(format!("Decoded from {}, which edits keep.", charset.name()));
        }
        if text.contains('\0') {
            notices.push("It has NUL characters, which JSON writes as \\u0000.".into());
        }
        if malformed {
            notices.push(format!("Bytes that are not valid {} are shown as \u{fffd}.", charset.name()));
        }
        Ok(with_notices(text.into_owned(), &notices))
    }

    fn start(&mut self, request: &ReadFile) -> io::Result<PageStart> {
        let bom = self.charset.bom as u64;
        let unit = self.charset.unit() as u64;
        match (request.byte_offset, request.offset.unwrap_or(1)) {
            (Some(byte), _) => Ok(PageStart { byte: (byte / unit * unit).clamp(bom, self.size), line: None }),
            (None, back @ ..0) => self.start_from_end(back.unsigned_abs()),
            (None, line) => self.start_of(line.max(1) as u64),
        }
    }

    /// `shown` counts the page's whole lines.
    fn how_to_read_on(&self, Range { start, end }: Range<u64>, line: Option<i64>, shown: i64) -> String {
        let size = self.size;
        let total = self.lines.map_or_else(|| format!("a file of {size} bytes"), |lines| lines.to_string());
        match line.map(|line| (line, line + shown)) {
            Some((line @ 1.., next)) => format!("Lines {line} to {} of {total}. Read on with offset={next}.", next - 1),
            Some((line, next)) => format!("{shown} of the last {} lines. Read on with offset={next}.", -line),
            None => format!("Bytes {start} to {end} of {size}. Read on with byte_offset={end}."),
        }
    }

    /// The page stops at `end`, within its first line.
    fn how_to_leave_a_long_line(&mut self, end: u64, line: Option<i64>) -> io::Result<String> {
        let size = self.size;
        let read_on =
            format!("This line is longer than a page. Read on with byte_offset={end}; the file has {size} bytes.");
        let from = end / self.charset.unit() as u64 * self.charset.unit() as u64;
        let rest = self.bytes(from, MAX_PASSED_OVER)?;
        let next = self.charset.line_ends(&rest).next().map(|at| from + at as u64);
        Ok(match (next, line) {
            (Some(next), None) if next < size => format!("{read_on} To pass over it, use byte_offset={next}."),
            (Some(next), Some(line)) if next < size => format!("{read_on} To pass over it, use offset={}.", line + 1),
            (None, Some(line)) if from + MAX_PASSED_OVER < size && line != -1 => {
                format!("{read_on} To pass over it, use offset={}.", line + 1)
            }
            _ => read_on,
        })
    }

    /// Finds a line by its number. Past the end, the result has the file's size and the number of a further line.
    fn start_of(&mut self, wanted: u64) -> io::Result<PageStart> {
        let began = Instant::now();
        let mut position = self.charset.bom as u64;
        let mut line = 1;
        let mut start = position;
        while line < wanted && position < self.size {
            let chunk = self.chunk(position, CHUNK, began)?;
            for end in self.charset.line_ends(&chunk).take((wanted - line).try_into().unwrap_or(usize::MAX)) {
                line += 1;
                start = position + end as u64;
            }
            position += CHUNK;
        }
        if line != wanted {
            let has_unended_line = start < self.size;
            line += u64::from(has_unended_line);
            start = self.size;
        }
        Ok(PageStart { byte: start, line: Some(line as i64) })
    }

    /// Finds the start of the last `wanted` lines, or of the file if it has fewer.
    fn start_from_end(&mut self, wanted: u64) -> io::Result<PageStart> {
        let began = Instant::now();
        let bom = self.charset.bom as u64;
        let unit = self.charset.unit() as u64;
        let mut lines = 0;
        let mut end = self.size / unit * unit;
        while end > bom {
            let position = end.saturating_sub(CHUNK).max(bom);
            let chunk = self.chunk(position, end - position, began)?;
            let line_starts = self.charset.line_ends(&chunk).rev().map(|at| position + at as u64);
            for start in line_starts.filter(|&start| start < self.size) {
                lines += 1;
                if lines == wanted {
                    return Ok(PageStart { byte: start, line: Some(-(lines as i64)) });
                }
            }
            end = position;
        }
        Ok(PageStart { byte: bom, line: Some(-(lines as i64 + 1)) })
    }

    fn chunk(&mut self, position: u64, len: u64, began: Instant) -> io::Result<Vec<u8>> {
        if began.elapsed() > MAX_SEARCH {
            return Err(io::Error::other("that line was not reached in 30 s; use byte_offset"));
        }
        self.bytes(position, len)
    }

    fn bytes(&mut self, position: u64, len: u64) -> io::Result<Vec<u8>> {
        let len = len.min(self.size - position);
        let mut bytes = Vec::with_capacity(len as usize);
        self.source.seek(SeekFrom::Start(position))?;
        (&mut self.source).take(len).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
