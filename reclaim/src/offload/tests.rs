use fastrand::Rng;
use itertools::Itertools;

use super::packing::PackedLayout;

#[test]
fn packed_buffers_are_aligned_apart_and_in_few_bins() {
    for mut rng in (0..100).map(Rng::with_seed) {
        let (largest, count) = (2 << rng.u32(..32), rng.usize(..2000));
        let sizes = (0..count).map(|_| rng.usize(1..largest)).collect_vec();
        let PackedLayout { bin_sizes, offsets } = PackedLayout::new(&sizes, 512);
        assert!(bin_sizes.len() <= 257 && offsets.len() == sizes.len());
        let mut ends = vec![0; bin_sizes.len()];
        for ((bin, offset), bytes) in offsets.into_iter().zip(sizes) {
            assert!(offset % 512 == 0 && (ends[bin]..ends[bin] + 512).contains(&offset));
            ends[bin] = offset + bytes;
        }
        assert_eq!(ends, bin_sizes);
    }
}
