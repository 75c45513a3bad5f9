import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Repartitioned;

/**
 * Sends a topic through a repartition topic, whose finished records Kafka Streams deletes.
 *
 * <p>The arguments are the broker, the topic, a directory and group protocols. It runs one application
 * for each protocol, with the id TOPIC.PROTOCOL.
 */
public final class Repartition {
    public static void main(String[] arguments) {
        for (int index = 3; index < arguments.length; index++) {
            Properties settings = new Properties();
            settings.put("bootstrap.servers", arguments[0]);
            settings.put("application.id", arguments[1] + "." + arguments[index]);
            settings.put("state.dir", arguments[2]);
            settings.put("group.protocol", arguments[index]);
            settings.put("default.key.serde", Serdes.StringSerde.class);
            settings.put("default.value.serde", Serdes.StringSerde.class);
            settings.put("commit.interval.ms", 50);
            settings.put("repartition.purge.interval.ms", 50);
            settings.put("poll.ms", 50);
            settings.put("producer.linger.ms", 0);
            StreamsBuilder builder = new StreamsBuilder();
            builder.stream(arguments[1]).repartition(Repartitioned.as("by-key")).foreach((key, value) -> {});
            new KafkaStreams(builder.build(), settings).start();
        }
    }
}
