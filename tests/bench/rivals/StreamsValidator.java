import com.fasterxml.jackson.annotation.JsonProperty;
import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import java.io.File;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.time.format.DateTimeFormatter;
import java.time.format.DateTimeParseException;
import java.util.Arrays;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.Record;
import org.locationtech.jts.algorithm.locate.IndexedPointInAreaLocator;
import org.locationtech.jts.geom.Coordinate;
import org.locationtech.jts.geom.Envelope;
import org.locationtech.jts.geom.Geometry;
import org.locationtech.jts.geom.GeometryFactory;
import org.locationtech.jts.geom.LinearRing;
import org.locationtech.jts.geom.Location;
import org.locationtech.jts.geom.Polygon;
import org.locationtech.jts.geom.prep.PreparedGeometry;
import org.locationtech.jts.geom.prep.PreparedGeometryFactory;
import org.locationtech.jts.geom.util.GeometryFixer;
import org.locationtech.jts.index.strtree.STRtree;

/**
 * The validator as a Kafka Streams application, tuned for throughput.
 *
 * <p>It parses each event once into a typed class, and adds its fields to the original bytes.
 * Its one argument is a JSON object with the topics and settings.
 */
public final class StreamsValidator {
    private static final ObjectMapper JSON =
            new ObjectMapper().disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES);
    private static final ObjectReader EVENTS = JSON.readerFor(Event.class);
    private static final GeometryFactory SHAPES = new GeometryFactory();
    private static final Envelope WORLD = new Envelope(-180, 180, -90, 90);

    static final class Event {
        @JsonProperty("event_id") public String id;
        public String ts;
        public String crs;
        public Shape geometry;
    }

    static final class Shape {
        public String type;
        public JsonNode coordinates;
    }

    /** An area, with the bytes that end an event which lies in it. */
    record Zone(IndexedPointInAreaLocator locator, PreparedGeometry prepared, byte[] ending) {}

    /** An event broke a rule. This has no stack trace, so it is cheap. */
    static final class Rejected extends Exception {
        Rejected(String rule) {
            super(rule, null, false, false);
        }
    }

    public static void main(String[] arguments) throws IOException {
        JsonNode job = JSON.readTree(arguments[0]);
        STRtree zones = readZones(new File(job.get("zones").asText()));
        Topology topology = new Topology()
                .addSource("source", job.get("source").asText())
                .addProcessor("validate", () -> new Validate(zones), "source")
                .addSink("output", job.get("output").asText(), "validate")
                .addSink("dlq", job.get("dlq").asText(), "validate");
        new KafkaStreams(topology, settings(job)).start();
    }

    private static Properties settings(JsonNode job) {
        Properties settings = new Properties();
        settings.put("application.id", job.get("output").asText());
        settings.put("bootstrap.servers", job.get("bootstrap").asText());
        settings.put("state.dir", job.get("directory").asText());
        settings.put("default.key.serde", Serdes.ByteArraySerde.class);
        settings.put("default.value.serde", Serdes.ByteArraySerde.class);
        settings.put("processing.guarantee", job.get("guarantee").asText());
        settings.put("commit.interval.ms", 1000);
        settings.put("buffered.records.per.partition", 20_000);
        settings.put("enable.metrics.push", false);
        settings.put("consumer.max.poll.records", 10_000);
        settings.put("producer.compression.type", "zstd");
        settings.put("producer.compression.zstd.level", 1);
        settings.put("producer.batch.size", 512 << 10);
        settings.put("producer.linger.ms", 100);
        return settings;
    }

    private static STRtree readZones(File file) throws IOException {
        STRtree zones = new STRtree();
        for (JsonNode feature : JSON.readTree(file).get("features")) {
            Geometry area = GeometryFixer.fix(area(JSON.treeToValue(feature.get("geometry"), Shape.class)));
            String id = feature.get("properties").get("OBJECTID").asText();
            byte[] ending = bytes(",\"area_id\":\"" + id + "\",\"validated_by\":\"rival\"}");
            Zone zone = new Zone(new IndexedPointInAreaLocator(area), PreparedGeometryFactory.prepare(area), ending);
            zones.insert(area.getEnvelopeInternal(), zone);
        }
        zones.build();
        return zones;
    }

    static final class Validate extends ContextualProcessor<byte[], byte[], byte[], byte[]> {
        private final STRtree zones;

        Validate(STRtree zones) {
            this.zones = zones;
        }

        @Override
        public void process(Record<byte[], byte[]> record) {
            byte[] value = record.value();
            try {
                byte[] ending = zoneOf(parse(value).geometry).ending();
                byte[] validated = Arrays.copyOf(value, value.length - 1 + ending.length);
                System.arraycopy(ending, 0, validated, value.length - 1, ending.length);
                context().forward(record.withValue(validated), "output");
            } catch (Rejected rejected) {
                var source = context().recordMetadata().orElseThrow();
                record.headers()
                        .add("rule", bytes(rejected.getMessage()))
                        .add("source_topic", bytes(source.topic()))
                        .add("source_partition", bytes(Integer.toString(source.partition())))
                        .add("source_offset", bytes(Long.toString(source.offset())));
                context().forward(record, "dlq");
            }
        }

        private Zone zoneOf(Shape shape) throws Rejected {
            Zone zone;
            try {
                zone = "Point".equals(shape.type) ? zoneOf(position(shape.coordinates)) : zoneOf(area(shape));
            } catch (IllegalArgumentException malformed) {
                throw new Rejected("STR_GEOM_001");
            }
            if (zone == null) throw new Rejected("STR_AOI_001");
            return zone;
        }

        private Zone zoneOf(Coordinate point) throws Rejected {
            if (!WORLD.covers(point)) throw new Rejected("STR_RANGE_001");
            for (Object near : zones.query(new Envelope(point))) {
                if (near instanceof Zone zone && zone.locator().locate(point) != Location.EXTERIOR) return zone;
            }
            return null;
        }

        private Zone zoneOf(Geometry shape) throws Rejected {
            if (shape.isEmpty()) throw new Rejected("STR_GEOM_002");
            if (!WORLD.covers(shape.getEnvelopeInternal())) throw new Rejected("STR_RANGE_001");
            if (!shape.isValid()) throw new Rejected("STR_GEOM_003");
            for (Object near : zones.query(shape.getEnvelopeInternal())) {
                if (near instanceof Zone zone && zone.prepared().covers(shape)) return zone;
            }
            return null;
        }
    }

    private static Event parse(byte[] value) throws Rejected {
        Event event;
        try {
            event = EVENTS.readValue(value);
        } catch (IOException | IllegalArgumentException unreadable) {
            throw new Rejected("STR_PARSE_001");
        }
        if (event == null || event.id == null || event.ts == null || event.crs == null
                || event.geometry == null || event.geometry.coordinates == null) {
            throw new Rejected("STR_SCHEMA_001");
        }
        try {
            DateTimeFormatter.ISO_DATE_TIME.parse(event.ts);
        } catch (DateTimeParseException unreadable) {
            throw new Rejected("STR_SCHEMA_001");
        }
        if (!event.crs.equals("EPSG:4326")) throw new Rejected("STR_CRS_001");
        return event;
    }

    private static Geometry area(Shape shape) {
        if ("Polygon".equals(shape.type)) return polygon(shape.coordinates);
        if (!"MultiPolygon".equals(shape.type)) throw new IllegalArgumentException("not an area");
        Polygon[] parts = new Polygon[shape.coordinates.size()];
        Arrays.setAll(parts, index -> polygon(shape.coordinates.path(index)));
        return SHAPES.createMultiPolygon(parts);
    }

    private static Polygon polygon(JsonNode rings) {
        LinearRing[] holes = new LinearRing[Math.max(rings.size() - 1, 0)];
        Arrays.setAll(holes, index -> ring(rings.path(index + 1)));
        return SHAPES.createPolygon(ring(rings.path(0)), holes);
    }

    private static LinearRing ring(JsonNode positions) {
        Coordinate[] points = new Coordinate[positions.size()];
        Arrays.setAll(points, index -> position(positions.path(index)));
        return SHAPES.createLinearRing(points);
    }

    private static Coordinate position(JsonNode pair) {
        if (!pair.path(0).isNumber() || !pair.path(1).isNumber()) throw new IllegalArgumentException("no position");
        return new Coordinate(pair.get(0).doubleValue(), pair.get(1).doubleValue());
    }

    private static byte[] bytes(String text) {
        return text.getBytes(StandardCharsets.UTF_8);
    }
}
