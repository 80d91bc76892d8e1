//! Images as images, and a description of other binary files.

use std::fs::File;
use std::io::{BufReader, Cursor, Seek};
use std::path::Path;

use base64::Engine;
use image::codecs::jpeg::JpegEncoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult, Limits, Rgb, RgbImage};
use parking_lot::Mutex;

use crate::base::encoding::hex;
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::worker::{Block, Content};

/// Models scale anything larger down themselves.
const MAX_SIDE: u32 = 1568;
/// As base64, this stays under the 1 MB that the strictest client takes.
const MAX_BYTES: usize = 700_000;
const MAX_DECODED: u64 = 512 << 20;

/// Images are decoded one at a time, which bounds the worker's memory.
static DECODING: Mutex<()> = Mutex::new(());

/// `None` unless the bytes are those of an image that models can see.
pub fn image(file: &File, sample: &[u8], size: u64) -> Option<Result<Content>> {
    use ImageFormat::{Gif, Jpeg, Png, WebP};
    let format = image::guess_format(sample).ok().filter(|format| [Png, Jpeg, Gif, WebP].contains(format))?;
    let _decoding = DECODING.lock();
    let kind = format.to_mime_type();
    Some(convert(file, format, sample, size).map_err(|error| {
        let reason = format!("This file starts like an {kind} of {size} bytes, but cannot be shown: {error}.");
        Error::invalid(reason).suffix("Convert or shrink it.").hint(Hint::RunCommand)
    }))
}

fn convert(mut file: &File, format: ImageFormat, sample: &[u8], size: u64) -> ImageResult<Content> {
    file.rewind()?;
    let mut decoder = ImageReader::with_format(BufReader::new(file), format).into_decoder()?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED);
    limits.reserve(decoder.total_bytes())?;
    let (width, height) = decoder.dimensions();
    let orientation = decoder.orientation()?;
    // Even a small image is decoded: a damaged one would make the client's next request fail.
    let mut picture = DynamicImage::from_decoder(decoder)?;
    let mut notice = format!("[{}, {width}x{height}, {size} bytes", format.to_mime_type());
    let mut bytes = sample.to_vec();
    let mut format = format;
    let mut side = MAX_SIDE.min(width.max(height));
    // Models do not look at an image's metadata, so a turn that it asks for is made here.
    if side < width.max(height) || size > MAX_BYTES as u64 || orientation != Orientation::NoTransforms {
        picture = picture.thumbnail(side, side);
        picture.apply_orientation(orientation);
        loop {
            (bytes, format) = encode(&picture, format)?;
            if bytes.len() <= MAX_BYTES {
                break;
            }
            side = side * 3 / 4;
            picture = picture.thumbnail(side, side);
        }
        let how = if side < width.max(height) { "scaled down and " } else { "" };
        notice += &format!("; {how}shown at {}x{}", picture.width(), picture.height());
    }
    let base64 = base64::engine::general_purpose::STANDARD.encode(bytes);
    Ok(vec![Block::Image { mime: format.to_mime_type().into(), base64 }, Block::Text(notice + "]")])
}

/// PNG keeps text sharp. Photographs, and whatever is too large as PNG, become JPEG.
fn encode(picture: &DynamicImage, was: ImageFormat) -> ImageResult<(Vec<u8>, ImageFormat)> {
    let mut bytes = Vec::new();
    if was != ImageFormat::Jpeg {
        picture.write_to(Cursor::new(&mut bytes), ImageFormat::Png)?;
        if bytes.len() <= MAX_BYTES {
            return Ok((bytes, ImageFormat::Png));
        }
        bytes.clear();
    }
    let pixels = picture.to_rgba8();
    let on_white = RgbImage::from_fn(pixels.width(), pixels.height(), |x, y| {
        let [red, green, blue, alpha] = pixels.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|colour| (255 - (255 - colour) * alpha / 255) as u8))
    });
    on_white.write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, 82))?;
    Ok((bytes, ImageFormat::Jpeg))
}

/// Names the common binary formats, some of which start with no NUL.
pub fn signature(sample: &[u8]) -> Option<&'static str> {
    const KNOWN: [(&[u8], &str); 9] = [
        (b"%PDF-", "a PDF document"),
        (b"PK\x03\x04", "a zip archive, or a format built on zip"),
        (b"\x1f\x8b", "gzip data"),
        (b"\x28\xb5\x2f\xfd", "zstd data"),
        (b"\xfd7zXZ", "xz data"),
        (b"\x7fELF", "an ELF program or library"),
        (b"\0asm", "a WebAssembly module"),
        (b"SQLite format 3\0", "an SQLite database"),
        (b"\xff\xfe\0\0", "UTF-32 text, which iconv can convert"),
    ];
    KNOWN.iter().find(|(start, _)| sample.starts_with(start)).map(|(_, name)| *name)
}

pub fn describe(path: &Path, sample: &[u8], size: u64) -> Content {
    let kind = signature(sample).unwrap_or("of no known kind");
    let start = hex(sample.get(..16).unwrap_or(sample));
    let text = format!(
        "[{} is a binary file of {size} bytes, {kind}. It starts with {start}. Inspect it with a command.]",
        path.display()
    );
    vec![Block::Text(text)]
}
