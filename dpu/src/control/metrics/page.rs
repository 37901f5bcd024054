//! Collects one scrape's values for the `prometheus` crate to encode.
//!
//! The shards count in plain integers, so there is no registry of live metrics: each scrape builds
//! its families from a snapshot.

use kvdock_proto::counters::Histogram;
use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, MetricFamily, MetricType};

type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
pub(super) struct Page(Vec<Family>);

pub(super) struct Family(MetricFamily);

impl Page {
    /// Finds or adds the metric `kvdock_{name}`. As Prometheus's naming rules have it, that is a
    /// counter if the name ends in `_total`, and otherwise a gauge.
    pub fn family(&mut self, name: &str, help: &str) -> &mut Family {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        self.find_or_add(name, help, kind)
    }

    pub fn histogram_family(&mut self, name: &str, help: &str) -> &mut Family {
        self.find_or_add(name, help, MetricType::HISTOGRAM)
    }

    pub fn encode(self) -> prometheus::Result<String> {
        let mut text = String::new();
        for Family(family) in self.0 {
            if family.get_metric().is_empty() {
                // The encoder refuses a family with no series, but the page lists every metric.
                let (name, help) = (family.name(), family.help());
                let kind = format!("{:?}", family.get_field_type()).to_lowercase();
                text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
            } else {
                TextEncoder.encode_utf8(&[family], &mut text)?;
            }
        }
        Ok(text)
    }

    fn find_or_add(&mut self, name: &str, help: &str, kind: MetricType) -> &mut Family {
        let name = format!("kvdock_{name}");
        let at = self.0.iter().position(|family| family.0.name() == name).unwrap_or_else(|| {
            let mut family = MetricFamily::default();
            family.set_name(name);
            family.set_help(help.into());
            family.set_field_type(kind);
            self.0.push(Family(family));
            self.0.len() - 1
        });
        &mut self.0[at]
    }
}

impl Family {
    pub fn put(&mut self, labels: Labels<'_>, value: u64) {
        let mut series = series(labels);
        if self.0.get_field_type() == MetricType::COUNTER {
            let mut counter = proto::Counter::default();
            counter.set_value(value as f64);
            series.set_counter(counter);
        } else {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value as f64);
            series.set_gauge(gauge);
        }
        self.0.mut_metric().push(series);
    }

    /// In seconds.
    pub fn put_histogram(&mut self, labels: Labels<'_>, latency: &Histogram) {
        let (seconds, mut within) = (|micros: u64| micros as f64 / 1e6, 0);
        let buckets = Histogram::BOUNDS_US.into_iter().zip(latency.counts).map(|(bound, count)| {
            within += count;
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(seconds(bound));
            bucket.set_cumulative_count(within);
            bucket
        });
        let (mut series, mut histogram) = (series(labels), proto::Histogram::default());
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(latency.counts.iter().sum());
        histogram.set_sample_sum(seconds(latency.sum_us));
        series.set_histogram(histogram);
        self.0.mut_metric().push(series);
    }
}

fn series(labels: Labels<'_>) -> proto::Metric {
    let pair = |&(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    };
    proto::Metric::from_label(labels.iter().map(pair).collect())
}
