//! What must hold for any input to the project's own parsers.
//!
//! `scripts/fuzz` searches for an input that breaks it. The unit test here runs seeded changes to each target's seeds.

pub struct Target {
    pub name: &'static str,
    /// Inputs that the parser accepts.
    pub seeds: &'static [&'static [u8]],
    /// Panics at a finding. Says whether the parser accepted the input.
    pub check: fn(&[u8]) -> bool,
}

/// Each part's targets are a module of that part, so that they can reach its private items.
pub fn targets() -> Vec<&'static Target> {
    let parts = [
        crate::gate::fuzz::TARGETS,
        #[cfg(feature = "server")]
        crate::runner::fuzz::TARGETS,
        #[cfg(feature = "server")]
        crate::server::fuzz::TARGETS,
        #[cfg(feature = "server")]
        crate::worker::fuzz::TARGETS,
    ];
    parts.into_iter().flatten().collect()
}

/// The input, cut at its first `|`s. Missing parts are empty.
pub(crate) fn parts<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut parts = input.splitn(N, |&byte| byte == b'|');
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}

pub(crate) fn texts<const N: usize>(input: &[u8]) -> [String; N] {
    parts(input).map(|part| String::from_utf8_lossy(part).into_owned())
}

/// A tar archive with an entry for each line: `KIND NAME TARGET`. The kind is tar's own letter, such as 0 for a file,
/// 1 for a hard link, 2 for a symbolic link and 5 for a directory. Bytes would seldom get past a header's checksum.
#[cfg(feature = "server")]
pub(crate) fn archive(input: &[u8]) -> Option<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for line in input.split(|&byte| byte == b'\n').take(12) {
        let mut words = line.split(|&byte| byte == b' ');
        let kind = *words.next()?.first()?;
        let name = words.next()?;
        let target = words.next().unwrap_or_default();
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name.get_mut(..name.len())?.copy_from_slice(name);
        header.set_link_name_literal(target).ok()?;
        header.set_entry_type(tar::EntryType::new(kind));
        header.set_mode(0o6755);
        header.set_size(0);
        header.set_cksum();
        archive.append(&header, std::io::empty()).ok()?;
    }
    archive.into_inner().ok()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const PIECES: &str =
        ".. ../ / - --x %2d %2e%2e %00 %0a %20 %2f % ; $(id) = {word} * v 9 + refs/heads/ é \\ \" @ : \r \x1b[";

    #[test]
    fn every_target_holds_for_its_seeds_and_for_changes_to_them() {
        let pieces: Vec<&str> = PIECES.split(' ').chain([" ", "\n", " ref=", " project=app"]).collect();
        for &Target { name, seeds, check } in targets() {
            if name == "image-layers" && !crate::base::privilege::is_root() {
                // Past the test runner's capture, so that the skip is never silent.
                writeln!(std::io::stderr(), "SKIPPED the fuzz target {name}: it needs root, for chroot").unwrap();
                continue;
            }
            assert!(seeds.iter().all(|seed| check(seed)), "{name} refuses one of its seeds");
            let rounds = if name == "gate-request" { 50_000 } else { 300 };
            let changed = (0..rounds).map(|seed| {
                let mut rng = fastrand::Rng::with_seed(seed);
                let mut input = seeds[rng.usize(..seeds.len())].to_vec();
                for _ in 0..rng.usize(1..3) {
                    let start = rng.usize(..=input.len()).max(rng.usize(..=input.len()));
                    let piece =
                        if rng.u8(..8) == 0 { vec![rng.u8(..)] } else { pieces[rng.usize(..pieces.len())].into() };
                    input.splice(start..(start + rng.usize(..3)).min(input.len()), piece);
                }
                input
            });
            let accepted = changed.filter(|input| check(input)).count() as u64;
            assert!(accepted * 50 > rounds, "{name} accepted {accepted} inputs, so the test says little");
        }
    }
}
